#!/usr/bin/env bash
# Runs the tests in a Windows CPython under Wine. It needs wine, micromamba and GNU ld. Everything goes in .windows/.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD/.windows
# Wine 8's own C library lacks crealf, which NumPy calls.
export WINEPREFIX=$root/wine WINEDEBUG=-all WINEDLLOVERRIDES='ucrtbase=n,b;mscoree,mshtml='

for program in wine micromamba ld; do
    command -v $program >/dev/null || { echo "$program is missing; install it first" >&2 && exit 1; }
done
if [ ! -e "$root/ready" ]; then
    micromamba create -y -q --platform win-64 -p "$root/python" -c conda-forge python=3.11
    wine winecfg -v win10
    # Wine 8 lacks the library from which Rust, and so safetensors, takes random bytes. This one passes the call on.
    echo 'LIBRARY bcryptprimitives.dll EXPORTS ProcessPrng = advapi32.SystemFunction036' >"$root/random.def"
    ld -m i386pep --shared -e 0 -o "$root/python/bcryptprimitives.dll" "$root/random.def"
    touch "$root/ready"
fi
# pip reads markers as on this machine, so it misses what pytest needs on Windows.
tools/foreign_wheels.sh "$root/site" win_amd64 colorama safetensors gguf rich "dask[array]"

[ $# -gt 0 ] || set -- tests/core tests/interop/test_files.py tests/checkpoints tests/cli \
    tests/jit/test_numba.py tests/jit/test_memory.py tests/runtime/test_process.py \
    tests/jit/test_targets.py::test_the_digest tests/formats/test_digest.py
# Python needs pipes for its standard streams here.
: | PYTHONPATH="src;.windows/site" wine "$root/python/python.exe" -m pytest -q -p no:cacheprovider "$@" 2>&1 | cat
