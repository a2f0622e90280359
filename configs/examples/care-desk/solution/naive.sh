#!/bin/bash
# It follows the old policy, takes the first shipment that it sees, and asks the customer nothing.
set -euo pipefail
cp "${SOLUTION_DIR:-/solution}"/naive/* output/
