#!/usr/bin/env bash
# Runs Python on an emulated AArch64 CPU, from Debian 12's and PyPI's packages. Everything goes in .arm64/.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD/.arm64

# unpack ARCHITECTURE PACKAGE...: with private apt state, so that the host stays as it is.
unpack() {
    local state=$root/apt-$1 target=$root/$1
    local options=(-o "APT::Architecture=$1" -o "APT::Architectures=$1" -o "Dir::State::Lists=$state/lists"
        -o "Dir::State::status=$state/status" -o "Dir::Cache=$state" -o Dir::Cache::archives=archives
        -o Debug::NoLocking=true -o "APT::Sandbox::User=$(id -un)")
    mkdir -p "$state/lists/partial" "$state/archives/partial" "$target"
    touch "$state/status"
    apt-get "${options[@]}" -qq -o APT::Update::Post-Invoke::= update
    apt-get "${options[@]}" -qq --download-only --no-install-recommends install "${@:2}"
    for package in "$state"/archives/*.deb; do dpkg -x "$package" "$target"; done
}

host=$(dpkg --print-architecture)
if [ ! -e "$root/ready" ]; then
    unpack "$host" qemu-user-static
    unpack arm64 python3.11 libstdc++6 libgomp1
    touch "$root/ready"
fi
tools/foreign_wheels.sh "$root/site" "manylinux_2_28_aarch64 manylinux_2_27_aarch64 manylinux2014_aarch64" \
    onnx onnxruntime ai-edge-litert

# The runtimes pick their kernels by this file, and onnxruntime crashes on the host's. 0xd0c is a Neoverse N1.
mkdir -p "$root/arm64/proc"
for cpu in $(seq 0 $(($(nproc --all) - 1))); do
    printf 'processor\t: %s\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU part\t: 0xd0c\n\n' "$cpu"
done >"$root/arm64/proc/cpuinfo"

PYTHONPATH=.:src:$root/site exec "$root/$host/usr/bin/qemu-aarch64-static" -cpu neoverse-n1 \
    -L "$root/arm64" "$root/arm64/usr/bin/python3.11" "$@"
