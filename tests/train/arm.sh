#!/usr/bin/env bash
# Cross-builds the native trainer for aarch64, and trains with it under qemu-user, on the library
# from onnxruntime's aarch64 wheel. It needs Debian, and the host's build on PATH.
#
#   tests/train/arm.sh BUILD_DIR
set -euo pipefail

root=$(cd "$(dirname "$0")/../.." && pwd)
build=$(realpath -m "$1")
sysroot=$build/sysroot

# Abseil is the one library that must be built for Arm. apt keeps its lists for that apart, so the
# system gains no second architecture.
fetch() (
  rm -rf "$build/downloads"
  mkdir -p "$build/downloads/lists/partial"
  cd "$build/downloads"
  apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::Cache=/dev/null
    -o "Dir::State::Lists=$PWD/lists" -o Dir::State::Status=/dev/null -o "APT::Sandbox::User=$(id -un)")
  "${apt[@]}" update
  "${apt[@]}" download libabsl-dev
  "${apt[@]}" download "$(dpkg-deb -f libabsl-dev_*.deb Depends | grep -o 'libabsl[0-9]\+')"
  for package in *.deb; do dpkg-deb -x "$package" sysroot; done
  python -m pip install -q --no-deps --only-binary :all: --platform manylinux_2_28_aarch64 \
    --no-compile --target sysroot/wheel -c "$root/requirements/constraints.txt" onnxruntime
  rm -rf "$sysroot"
  mv sysroot "$sysroot"
  rm -rf "$build/downloads"
)
[[ $sysroot -nt $root/requirements/constraints.txt ]] || fetch

# Of FlatBuffers only the headers and the host's compiler are used. The arithmetic is onnxruntime's,
# so optimising would only make the build slower.
libraries=$sysroot/usr/lib/aarch64-linux-gnu
cmake -S "$root" -B "$build" -G Ninja --toolchain "$root/cmake/aarch64-linux-gnu.cmake" \
  -DONNXGRAD_BUILD_GENERATOR=OFF -DCMAKE_BUILD_TYPE=None "-Dabsl_DIR=$libraries/cmake/absl" \
  "-Dflatbuffers_DIR=/usr/lib/$(c++ -print-multiarch)/cmake/flatbuffers" \
  "-DPython_EXECUTABLE=$(command -v python)" >/dev/null
cmake --build "$build" --target train-artifacts -j "${JOBS:-$(nproc)}"

# qemu looks for each file under this root first. onnxruntime crashes on the description of some
# hosts' processors, so it gets that of one Cortex-A72.
machine=$build/machine
cpus=$machine/sys/devices/system/cpu
mkdir -p "$machine/proc" "$cpus"
ln -sfn /usr/aarch64-linux-gnu/lib "$machine/lib"
echo 0 | tee "$cpus/possible" "$cpus/present" >"$cpus/online"
printf '%s\t: %s\n' processor 0 Features 'fp asimd' 'CPU implementer' 0x41 'CPU architecture' 8 \
  'CPU variant' 0x0 'CPU part' 0xd08 'CPU revision' 3 >"$machine/proc/cpuinfo"

PYTHONPATH=$root/tests/python:${PYTHONPATH:-} python "$root/tests/train/compare_with_host.py" \
  qemu-aarch64 -cpu cortex-a72 -L "$machine" -E "LD_LIBRARY_PATH=$libraries" \
  "$build/cli/train-artifacts" --runtime "$sysroot"/wheel/onnxruntime/capi/libonnxruntime.so.*
