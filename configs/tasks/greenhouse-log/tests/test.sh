#!/bin/bash
set -euo pipefail
python3 -I "${TESTS_DIR:-/tests}/grade.py" > "${LOGS_DIR:-/logs}/verifier/reward.txt"
