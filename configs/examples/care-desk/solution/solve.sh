#!/bin/bash
set -euo pipefail
python3 "${SOLUTION_DIR:-/solution}/ask.py"
cp "${SOLUTION_DIR:-/solution}"/careful/* output/
