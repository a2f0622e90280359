#!/bin/bash
set -euo pipefail
python3 -I "${TESTS_DIR:-/tests}/replay.py"
