#!/usr/bin/env bash
# foreign_wheels.sh FOLDER "PLATFORM..." PACKAGE...: unpacks fastk's dependencies, pytest and these packages for
# CPython 3.11 on another platform. It does nothing while the list stays the same.
set -euo pipefail
target=$1
read -ra platforms <<<"$2"
wanted=$(python3 -c '
import tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")'
    printf '%s\n' pytest hypothesis "${@:3}")

if [ "$(cat "$target/requirements.txt" 2>/dev/null)" != "$wanted" ]; then
    rm -rf "$target"
    pip install -q --no-compile --target "$target" --python-version 3.11 --only-binary=:all: \
        "${platforms[@]/#/--platform=}" -r <(echo "$wanted")
    echo "$wanted" >"$target/requirements.txt"
fi
