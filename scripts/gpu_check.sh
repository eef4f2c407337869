#!/usr/bin/env bash
# Runs the CUDA tests and then the benchmark in under 9 minutes, from a checkout, with no install or network.
# Each stage writes to OUTDIR as it goes, and runs whatever became of the other. A test that hangs is stopped
# after two minutes, the others go on, and tracebacks.txt gets each traceback at once.
# Without a GPU the CUDA tests skip, a few others run, and the benchmark takes tiny sizes.
set -uo pipefail
shopt -s extglob

if [[ $# -ne 1 || $1 == -* ]]; then
  echo "usage: [PYTHON=python3] [GPU_CHECK_SECONDS=510] $0 OUTDIR" >&2
  exit 2
fi
budget=${GPU_CHECK_SECONDS:-510}
if [[ $budget != [1-9]+([0-9]) && $budget != [2-9] ]]; then
  echo "GPU_CHECK_SECONDS is '$budget': give a whole number of seconds, 2 or more." >&2
  exit 2
fi
python=$(command -v "${PYTHON:-python3}") || { echo "No ${PYTHON:-python3} was found: set PYTHON." >&2; exit 2; }
[[ $python == /* ]] || python=$PWD/$python
mkdir -p "$1" && out=$(cd "$1" && pwd) && cd "$(dirname "$0")/.." || exit 2

# A new tuning cache, so that every candidate is checked and timed on this card.
PRECISION_KIT_CACHE_DIR=$(mktemp -d) || exit 2
trap 'rm -rf "$PRECISION_KIT_CACHE_DIR"' EXIT
export PRECISION_KIT_CACHE_DIR PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
rm -f "$out"/{summary.txt,tests.txt,bench.txt,bench.json,bench.png}

status=0
note() { echo "$*" | tee -a "$out/summary.txt"; }

# stage NAME DEADLINE ARGUMENTS...: an interrupt at the deadline lets it report what it has.
stage() {
  local name=$1 started=$SECONDS left=$(($2 - SECONDS)) result
  timeout --signal INT --kill-after 10 $((left > 0 ? left : 1)) "$python" "${@:3}" >"$out/$name.txt" 2>&1 &
  trap 'kill $! 2>/dev/null; exit 130' INT TERM
  wait $!
  case $? in
    0) result=passed ;;
    124 | 137) result="ran out of time" status=1 ;;
    *) result=failed status=1 ;;
  esac
  tail -n 40 "$out/$name.txt"
  note "$name: $result after $((SECONDS - started)) s; see $name.txt"
}

# The kernels go first, in case time runs out.
tests=(tests/kernels tests/int8 tests/!(kernels|int8|data|__pycache__)/ tests/test_*.py)
tests+=(-m 'cuda or smoke' -v --tb=short --continue-on-collection-errors -p no:cacheprovider)
workers=$(($(env -u OMP_NUM_THREADS nproc) / 2)) # Compiling takes most of the time, and one core.
"$python" -c 'import xdist' 2>/dev/null && tests+=(-n $((workers < 8 ? workers : 8)) --max-worker-restart 100)
bench=(--quick --output "$out")
if gpu=$(timeout 60 "$python" -c 'import torch; print(torch.cuda.get_device_name())' 2>/dev/null); then
  note "GPU: $gpu"
else
  note "No GPU was found. This is the CPU form: it runs no CUDA test, and its figures are a CPU's."
  bench+=(--shape 32x64x64 --rounds 1 --skip compile)
fi

stage tests $((budget / 2)) scripts/gpu_tests.py "$out" 120 "${tests[@]}"
stage bench "$budget" -m precision_kit bench "${bench[@]}"
exit $status
