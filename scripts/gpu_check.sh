#!/usr/bin/env bash
# Checks a GPU by stages, from a checkout, with no install or network. A call ends within 9 minutes, and the
# next one with the same OUTDIR goes on where it stopped. gpu_stages.py has the stages, and prints the usage.
python=$(command -v "${PYTHON:-python3}") || { echo "No ${PYTHON:-python3} was found: set PYTHON." >&2; exit 2; }
exec "$python" "$(dirname "$0")/gpu_stages.py" "$@"
