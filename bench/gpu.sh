#!/usr/bin/env bash
# Checks and then times everything that needs a GPU, from the checkout alone: bench/gpu.sh [FIGURES.json]
set -euo pipefail
figures=$(realpath "${1:-gpu.json}")
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD/kernels:$PWD/src:$PWD/export:$PWD/bench${PYTHONPATH:+:$PYTHONPATH}"
python -c 'import sys; from conan_engine.backends import cuda_is_usable; cuda_is_usable() or sys.exit("no usable GPU")'
python -m pytest -q -m gpu -p no:benchmark -n logical --maxprocesses 12 --dist worksteal -rfEs tests
python -m pytest -q -rfEs bench/test_gpu.py --benchmark-quiet --benchmark-json "$figures"
python bench/served_rates.py --backend cuda --rounds 3
