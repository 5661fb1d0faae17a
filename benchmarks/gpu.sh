#!/usr/bin/env bash
# Runs the CUDA tests and the GPU benchmarks: bash benchmarks/gpu.sh path/to/arcface_torch path/to/ARoFace
set -euo pipefail
host=$(realpath "${1:?pass the arcface_torch directory}")
aroface=$(realpath "${2:?pass the ARoFace directory}")
cd "$(dirname "$0")/.."

ARCFACE_TORCH=$host python -m pytest -q -m cuda -n 4
python benchmarks/parts.py "$host"
DARFACE_EXPERIMENTAL_GPU=1 python benchmarks/loops.py "$host" "$aroface"
