#!/usr/bin/env bash
# Tests, sanitises and benchmarks the whole project on a machine with an NVIDIA GPU.
#
#   bench/check_gpu.sh quick      times the main kernels, tests and trains, in under eight minutes on 16 cores
#   bench/check_gpu.sh            runs every other part, and continues after a failure
#   bench/check_gpu.sh PART...    runs only those
#   bench/check_gpu.sh --list     lists the parts
#
# It checks the sigmadepth that $PYTHON has installed, from a wheel or from this directory, and needs no network.
# Each part times out after $LIMIT seconds, and its output is kept under $OUT. DEVICE=cpu tries it with no GPU.
# quick and train-default render their data and have random weights, unless DATA names a list and PRETRAINED=1 says that the
# default preset's weights have been downloaded.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python}
device=${DEVICE:-cuda}
timeout_seconds=${LIMIT:-450}
out=${OUT:-runs/check_gpu}
workers=${WORKERS:-$(($(nproc) < 12 ? $(nproc) : 12))}
export HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1

mapfile -t test_parts < <(find tests -name 'test_*.py' | cut -d/ -f1,2 | sort -u)
all_parts=(quick backends "${test_parts[@]}" triton memcheck racecheck bench-loops bench-ops bench-shapes
  train-default train-base train-base-compiled train-memory throughput prediction interfaces)
pytest=("$python" -m pytest -p bench.failures -q --tb=short)

# Pytest takes an interrupt as the signal to stop and report.
run_with_timeout() {
  timeout --signal INT --kill-after 25 "$timeout_seconds" "$@"
}

run_tests() {
  local parallel=()
  ((workers > 1)) && parallel=(-n "$workers")
  OMP_NUM_THREADS=1 run_with_timeout "${pytest[@]}" "${parallel[@]}" "$@"
}

run_sanitiser() {
  # Without torch's caching allocator, each tensor is a separate allocation.
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 run_with_timeout compute-sanitizer --tool "$1" --error-exitcode 1 \
    "${pytest[@]}" tests/fusion/test_{agreement,resizing,pavpu,fuse_views,tsdf}.py -k "(cuda or triton) and ($2)"
}

run_benchmark() {
  run_with_timeout "$python" -m bench --device "$device" --out "$out/$1" -k "$2" --compile-jobs "$workers"
}

# The kernels are timed alone on the device. Tests and training then share it, and the remaining time.
run_quick() {
  local deadline=$((SECONDS + timeout_seconds)) status=0 training
  run_part backends || return
  timeout_seconds=$((timeout_seconds * 3 / 5)) run_benchmark quick "loop- or main" || status=1
  local timeout_seconds=$((deadline - SECONDS))
  run_part train-default 2>&1 | sed -u 's/^/training: /' &
  training=$!
  # Triton recompiles for each shape in the other files, which the part `triton` runs.
  run_tests tests --dist worksteal -k "not (triton or cpu-) or test_gpu.py" || status=1
  wait "$training" || status=1
  return "$status"
}

run_part() {
  case $1 in
    quick) run_quick ;;
    backends)
      run_with_timeout "$python" -c '
import sys
import sigmadepth.fusion as fusion
status = fusion.backend_status()
print(fusion.__file__, status)
sys.exit(any(status[name] for name in (status if sys.argv[1] == "cuda" else ["cpu"])))' "$device" ;;
    tests/fusion) run_tests tests/fusion -k "not triton" ;;
    triton) run_tests tests/fusion -k triton ;;  # a separate part, because compilation is slow
    tests/*) run_tests "$1" ;;
    memcheck) run_sanitiser memcheck "not any_mixture and not number_of_members" ;;
    racecheck) run_sanitiser racecheck "several or pavpu" ;;
    bench-loops) run_benchmark "$1" "loop-" ;;
    bench-ops) run_benchmark "$1" "not loop- and (main or batch_)" ;;
    bench-shapes) run_benchmark "$1" "not (loop- or batch_ or eager or compiled or -F.)" ;;
    train-default) run_with_timeout "$python" -m bench.pipeline whole-run ${DATA:+--data "$DATA"} ${PRETRAINED:+--pretrained} ;;
    train-*) run_with_timeout "$python" -m bench.pipeline throughput --job "${1#train-}" ;;
    throughput | prediction | interfaces) run_with_timeout "$python" -m bench.pipeline "$1" ;;
  esac
}

if [[ ${1:-} == --list ]]; then
  printf '%s\n' "${all_parts[@]}"
  exit
fi
parts=("${@%/}")
(($#)) || parts=("${all_parts[@]:1}")
for part in "${parts[@]}"; do
  if [[ " ${all_parts[*]} " != *" $part "* ]]; then
    echo "Unknown part $part. Expected one of: ${all_parts[*]}" >&2
    exit 2
  fi
done

mkdir -p "$out"
summary=()
status=0
for part in "${parts[@]}"; do
  echo "== $part"
  start=$SECONDS
  run_part "$part" 2>&1 | tee "$out/${part//\//-}.log"
  code=${PIPESTATUS[0]}
  elapsed=$((SECONDS - start))
  if ((code == 0)); then
    outcome=passed
  elif ((elapsed >= timeout_seconds)); then
    outcome="TIMED OUT" status=1
  else
    outcome=FAILED status=1
  fi
  summary+=("$part: $outcome after $elapsed s")
  echo "== ${summary[-1]}"
done

printf '%s\n' "" "${summary[@]}" | tee -a "$out/summary.txt"
exit "$status"
