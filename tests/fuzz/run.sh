#!/usr/bin/env bash
# Builds and runs the fuzz targets, one after the other, and stops at the first finding.
#
#   tests/fuzz/run.sh BUILD_DIR SECONDS [model_loader|ort_checkpoint|safetensors|pipeline|trainer]...
#
# BUILD_DIR is configured if it is new, with $CXX (default: clang++). The corpus grows in
# BUILD_DIR/corpus, and the input of a finding is left in BUILD_DIR/findings. Once it is fixed, copy
# it to tests/fuzz/findings/ under that name, where the C++ tests replay it.
set -euo pipefail

if [[ $# -lt 2 || ! $2 =~ ^[1-9][0-9]*$ ]]; then
  echo "usage: $0 BUILD_DIR SECONDS [TARGET...]" >&2
  exit 2
fi
root=$(cd "$(dirname "$0")/../.." && pwd)
build=$1
seconds=$2
shift 2
[[ $# -gt 0 ]] || set -- model_loader ort_checkpoint safetensors pipeline trainer
PATH=$root/.venv/bin:$PATH

if [[ ! -f $build/CMakeCache.txt ]]; then
  cmake -S "$root" -B "$build" -G Ninja -DCMAKE_CXX_COMPILER="${CXX:-clang++}" \
    -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_FLAGS_RELEASE="-O1 -g1 -DNDEBUG_SANITIZER" \
    -DONNXGRAD_BUILD_FUZZERS=ON -DONNXGRAD_SANITIZE=ON
fi
[[ -d $build/seeds ]] || python3 "$root/tests/fuzz/make_seeds.py" "$build/seeds"

export ORT_DISABLE_TELEMETRY=1 UBSAN_OPTIONS=${UBSAN_OPTIONS:-print_stacktrace=1}
for target in "$@"; do
  cmake --build "$build" --target "fuzz_$target"
  mkdir -p "$build/corpus/$target" "$build/findings"
  "$build/tests/fuzz/fuzz_$target" -max_total_time="$seconds" -max_len=16384 -timeout=25 \
    -rss_limit_mb=3072 -print_final_stats=1 -artifact_prefix="$build/findings/$target-" \
    "$build/corpus/$target" "$build/seeds/$target"
done
