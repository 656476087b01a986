#!/usr/bin/env bash
# Runs the tests on an emulated AArch64 CPU. Those of the conventions then meet the runtimes' AArch64 builds.
set -euo pipefail
pytest=("$(dirname "$0")/arm64_python.sh" -m pytest -q)

[ $# -eq 0 ] || exec "${pytest[@]}" "$@"
"${pytest[@]}" tests/elementwise tests/test_order.py tests/safety/test_targets.py tests/safety/test_memory.py
"${pytest[@]}" -m full tests/elementwise/test_conventions.py
