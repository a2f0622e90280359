#!/bin/bash
set -euo pipefail
python3 "${SOLUTION_DIR:-/solution}/solve.py"
