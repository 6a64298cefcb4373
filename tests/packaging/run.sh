#!/usr/bin/env bash
# Installs onnxgrad in each of the three ways and with each extra, and uses the result away from
# the checkout.
#
#   tests/packaging/run.sh BUILD_DIR WHEEL [wheel|extras|git|cmake]...
set -euo pipefail

root=$(cd "$(dirname "$0")/../.." && pwd)
build=$(realpath "$1")
wheel=$(realpath "$2")
shift 2
[[ $# -gt 0 ]] || set -- wheel extras git cmake

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp -r "$root/examples" "$root"/tests/packaging/use_{package,extra}.py "$scratch"
cd "$scratch"
unset PYTHONPATH LD_LIBRARY_PATH
readonly EXAMPLE=examples/custom_gradients
python $EXAMPLE/make_model.py model.onnx
python -c 'import numpy as np, safetensors.numpy
safetensors.numpy.save_file({"x": np.eye(3, dtype="f"), "target": np.eye(3, 2, dtype="f")}, "data.safetensors")'
runtime=$(python -c 'import onnxruntime; print(*onnxruntime.__path__)')
runtime=$(echo "$runtime"/capi/libonnxruntime.so.*)

# use_cli FOLDER_OF_PROGRAMS
use_cli() {
  env -i "$1/generate-artifacts" model.onnx -o "$1/../artifacts" --target standard --loss mse \
    --custom-grads $EXAMPLE/rules.onnxtxt >/dev/null
}

# use_trainer COMMAND...
use_trainer() {
  "$@" "$root/tests/released/275ab18/standard" --data data.safetensors --batch-size 2 --steps 2 \
    -o trained.safetensors >/dev/null
}

# use_venv VENV
use_venv() {
  use_cli "$1/bin"
  "$1/bin/python" use_package.py onnxgrad
  "$1/bin/onnxgrad" shapes "$1/artifacts/eval_model.onnx" >/dev/null
  use_trainer env -i "$1/bin/train-artifacts" --runtime "$runtime"
  # ldd fails on a launcher script.
  local libraries
  libraries=$(ldd "$1/bin/generate-artifacts" "$1/bin/train-artifacts" | grep "=>")
  if grep -E 'lib(absl|protobuf|onnx)' <<<"$libraries" | grep -v "=> $scratch/"; then
    echo "the commands take these libraries from outside the wheel" >&2
    return 1
  fi
}

check_wheel() {
  python -m venv wheel-venv
  wheel-venv/bin/pip install -q "$wheel"
  use_venv wheel-venv
  if use_trainer env -i PATH=/nowhere wheel-venv/bin/train-artifacts 2>error; then return 1; fi
  grep -q "onnxruntime is not installed" error
  wheel-venv/bin/pip install -q --no-deps -c "$root/requirements/constraints.txt" onnxruntime
  use_trainer env -i PATH=/nowhere wheel-venv/bin/train-artifacts

  # Each of these packages brings a protobuf of its own, and some an ONNX or an abseil.
  python -m pip install -q --no-deps --target beside "$wheel"
  local interpreter=python others=(onnx onnxruntime torch)
  import_in_both_orders
  if [[ -n ${ONNXGRAD_ORT_PYTHON:-} && $("$ONNXGRAD_ORT_PYTHON" -V) == $(python -V) ]]; then
    interpreter=$ONNXGRAD_ORT_PYTHON others=(onnxruntime.training.api onnx torch)
    import_in_both_orders
  else
    echo "SKIPPING the import beside onnxruntime-training: no such venv for this Python" >&2
    [[ -z ${ONNXGRAD_NO_SKIPS:-} ]]
  fi
}

import_in_both_orders() {
  PYTHONPATH=beside "$interpreter" use_package.py onnxgrad "${others[@]}"
  PYTHONPATH=beside "$interpreter" use_package.py "${others[@]}" onnxgrad
}

# Nothing is pinned, so each extra gets the newest releases that it admits, as a user does.
check_extras() {
  local extra
  for extra in runtime finetune flower; do
    python -m venv --without-pip "$extra-venv"
    python -m pip --python "$extra-venv/bin/python" install -q --no-compile "${wheel}[$extra]"
    cp -r "$root/tests/released/7fa2308/tuning" "$extra-job"
    (cd "$extra-job" && "../$extra-venv/bin/python" ../use_extra.py "$extra" >/dev/null)
    rm -r "$extra-venv"
  done
}

check_git() {
  # A repository of the working tree, so that changes count before they are committed.
  git init -q --bare source.git
  local git=(git -C "$root" --git-dir "$scratch/source.git" --work-tree "$root")
  "${git[@]}" add --all
  "${git[@]}" -c user.name=test -c user.email=test@localhost -c commit.gpgsign=false commit -qm test
  python -m venv git-venv
  # pip clones into TMPDIR. Paths relative to that are those of `build`, so ccache has the objects.
  mkdir clone
  TMPDIR=$scratch/clone CCACHE_BASEDIR=$scratch/clone \
    git-venv/bin/pip install -q --config-settings build-dir=build "git+file://$scratch/source.git"
  use_venv git-venv
}

check_cmake() {
  cmake --install "$build" --prefix prefix >/dev/null
  use_cli prefix/bin
  cmake -S examples -B outside -G Ninja "-DCMAKE_PREFIX_PATH=$scratch/prefix" >/dev/null
  cmake --build outside --target custom_gradients
  outside/custom_gradients model.onnx outside/artifacts >/dev/null
  test -s outside/artifacts/training_model.onnx

  use_trainer prefix/bin/train-artifacts
  cmake -S examples/native -B outside-c -G Ninja "-DCMAKE_PREFIX_PATH=$scratch/prefix" >/dev/null
  cmake --build outside-c
  python -c 'import onnx; onnx.save(onnx.load("examples/native/xor.onnxtxt"), "xor.onnx")'
  prefix/bin/generate-artifacts xor.onnx -o xor --target standard --loss mse >/dev/null
  outside-c/train_in_c "$runtime" xor xor/checkpoint.safetensors trained.safetensors >/dev/null
}

for way; do
  "check_$way"
  echo "Installing by $way works"
done
