#!/usr/bin/env bash
# Installs onnxgrad in each of the three ways, and uses the result away from the checkout.
#
#   tests/packaging/run.sh BUILD_DIR WHEEL [wheel|git|cmake]...
set -euo pipefail

root=$(cd "$(dirname "$0")/../.." && pwd)
build=$(realpath "$1")
wheel=$(realpath "$2")
shift 2
[[ $# -gt 0 ]] || set -- wheel git cmake

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp -r "$root/examples" "$root/tests/packaging/use_package.py" "$scratch"
cd "$scratch"
unset PYTHONPATH LD_LIBRARY_PATH
readonly EXAMPLE=examples/custom_gradients
python $EXAMPLE/make_model.py model.onnx

# use_cli FOLDER_OF_PROGRAMS
use_cli() {
  env -i "$1/generate-artifacts" model.onnx -o "$1/../artifacts" --target standard --loss mse \
    --custom-grads $EXAMPLE/rules.onnxtxt >/dev/null
}

# use_venv VENV
use_venv() {
  use_cli "$1/bin"
  "$1/bin/python" use_package.py onnxgrad
  "$1/bin/onnxgrad" shapes "$1/artifacts/eval_model.onnx" >/dev/null
  # ldd fails on a launcher script.
  local libraries
  libraries=$(ldd "$1/bin/generate-artifacts")
  if grep -E 'lib(absl|protobuf|onnx)' <<<"$libraries" | grep -v "=> $scratch/"; then
    echo "generate-artifacts takes these libraries from outside the wheel" >&2
    return 1
  fi
}

check_wheel() {
  python -m venv wheel-venv
  wheel-venv/bin/pip install -q "$wheel"
  use_venv wheel-venv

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
}

for way; do
  "check_$way"
  echo "Installing by $way works"
done
