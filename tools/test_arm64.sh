#!/usr/bin/env bash
# Runs the tests on an emulated AArch64 CPU. Those of the conventions then meet the runtimes' AArch64 builds.
set -euo pipefail
pytest=("$(dirname "$0")/arm64_python.sh" -m pytest -q)

[ $# -eq 0 ] || exec "${pytest[@]}" "$@"
"${pytest[@]}" tests/arithmetic tests/ops/test_order.py tests/ops/test_sums.py tests/jit/test_targets.py tests/jit/test_memory.py
"${pytest[@]}" -m full tests/arithmetic/test_conventions.py tests/formats/test_digest.py
