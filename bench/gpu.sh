#!/usr/bin/env bash
# Checks and then times everything that needs a GPU, from the checkout alone: bench/gpu.sh [FOLDER [STEP...]]
set -uo pipefail

# Each step with its limit in seconds. They sum to under 10 minutes, and a step also gets what earlier ones left over.
steps=(setup:35 plan:40 plan_tests:55 tests:130 plan_speed:45 served:55 drills:110 engine:115)
grace=4

target=$(realpath -m "${1:-gpu-results}")
results=${target%.json}
figures=$([[ $target == *.json ]] && echo "$target" || echo "$results/engine.json")
chosen=" ${*:2} "
for name in "${@:2}"; do
  [[ " ${steps[*]}" == *" $name:"* ]] || { echo "no step is named $name: choose from ${steps[*]%:*}" >&2; exit 2; }
done
mkdir -p "$results" && scratch=$(mktemp -d) && cd "$(dirname "$0")/.." || exit
trap 'kill -INT $(jobs -p) 2>/dev/null; wait; rm -rf "$scratch"' EXIT
export PYTHONPATH="$PWD/kernels:$PWD/src:$PWD/export:$PWD/bench:$PWD/tests${PYTHONPATH:+:$PYTHONPATH}"
export PYTHONUNBUFFERED=1 results figures scratch

run_tests() { python -m pytest -q -rfEs --tb short -m gpu -p no:benchmark -n logical --maxprocesses 12 --dist worksteal "$@"; }
run_bench() { python -m pytest -q -rfEs --tb short --benchmark-quiet "$@"; }

step_setup() {
  nvidia-smi
  python -m conan_cli doctor # which also compiles the CPU engine, the reference of the later steps
  python -c 'import sys; from conan_engine.backends import why_cuda_is_unusable as why; sys.exit(why())'
}
step_plan() { python bench/export_plans.py "$scratch/0.safetensors"; }
step_plan_tests() { run_tests tests/export/test_tensorrt.py; }
step_tests() { # only the files with such tests, as others need packages that a GPU machine may lack
  run_tests $(grep -rlE 'mark\.gpu|cases\.BACKENDS|DEVICES' --include 'test_*.py' --exclude test_tensorrt.py tests)
}
step_plan_speed() { run_bench bench/test_gpu_plans.py --benchmark-json "$results/plans.json"; }
step_served() { python bench/served_rates.py --backend cuda --rounds 3 >"$results/served.txt"; }
step_drills() { python bench/drills.py "$scratch"/[01].safetensors --backend cuda >"$results/drills.json"; }
step_engine() { run_bench bench/test_gpu.py -k "not served" --benchmark-json "$figures"; }
write_models() {
  python -c 'import sys; from helpers.support import random_checkpoint as make
for seed in (0, 1): make(seed, hidden=[2048, 2048]).save(f"{sys.argv[1]}/{seed}.safetensors")' "$scratch"
}
export -f $(compgen -A function)

# In the background, where the trap can stop it. SIGINT lets pytest and the scripts write what they have measured.
start() { timeout --signal INT --kill-after $grace "$1" bash -c "$2" & }

timeout 15 bash -c write_models || exit
# The kernels and PyTorch's peer compile beside the checks. That is stopped before anything is timed.
start 240 "run_bench bench/test_gpu.py -k compiled --benchmark-disable" >/dev/null 2>&1
compiling=$!

failed=0 deadline=0
for step in "${steps[@]}"; do
  name=${step%:*} deadline=$((deadline + ${step#*:}))
  [[ $chosen == "  " || $chosen == *" $name "* ]] || continue
  if [[ -n $compiling && $name =~ ^(plan_speed|served|drills|engine)$ ]]; then
    kill -INT $compiling 2>/dev/null
    wait $compiling
    compiling=
  fi
  began=$SECONDS
  echo "==== $name" | tee -a "$results/log.txt"
  start $((deadline - SECONDS)) "step_$name" >>"$results/log.txt" 2>&1
  wait $!
  case $? in
  0) outcome=ok ;;
  124 | 137) outcome="STOPPED at its limit" failed=1 ;;
  *) outcome=FAILED failed=1 ;;
  esac
  last=$(tail -n 1 "$results/log.txt" | grep -v "^==== $name$")
  [[ $outcome == ok && $last =~ [0-9]+\ skipped && ! $last =~ [0-9]+\ passed ]] && outcome=SKIPPED
  echo "$name, $((SECONDS - began)) s: $outcome${last:+: $last}" | tee -a "$results/summary.txt"
done
echo "The results are in $results"
exit $failed
