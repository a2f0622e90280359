#!/bin/bash
set -euo pipefail
python3 -I "${TESTS_DIR:-/tests}/grade.py" > "${LOGS_DIR:-/logs}/verifier/checks.json"
python3 -I "${TESTS_DIR:-/tests}/reward.py" > "${LOGS_DIR:-/logs}/verifier/reward.txt"
