#!/usr/bin/env bash
# Makes the environment and runs the tests. `--all` adds those that need PyTorch, TensorFlow or
# JAX's CUDA packages (6 GB, in an environment of their own); other arguments go to pytest.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

if [[ " $* " == *" --all "* ]]; then
  if [ "$(uname)" = Linux ]; then
    export PIB_CUDA_PYTHON=$VENV/cuda12/bin/python
    (VENV=$VENV/cuda12 && make_environment cuda12)
  fi
  make_environment dev,oracles
  # The exported page's runtime. Without npm, its test is skipped.
  runtime=$(grep -o 'onnxruntime-web@[0-9.]*' "$ROOT/pib_jax/export/request.py")
  export PIB_WEB_RUNTIME=$VENV/$runtime/node_modules
  if [ ! -d "$PIB_WEB_RUNTIME/onnxruntime-web" ] && command -v npm >/dev/null; then
    npm install --silent --ignore-scripts --no-audit --prefix "$VENV/$runtime" "$runtime" >&2
  fi
else
  make_environment dev
fi

cd "$ROOT"
unset PYTHONDONTWRITEBYTECODE # Or each process that a test starts compiles JAX's source again.
exec "$VENV/bin/python" -m pytest -q --numprocesses=2 --dist=loadfile "$@"
