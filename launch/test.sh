#!/usr/bin/env bash
# Makes the environment and runs the tests. `--all` adds those that need PyTorch or TensorFlow;
# other arguments go to pytest.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

if [[ " $* " == *" --all "* ]]; then
  make_environment dev,oracles
else
  make_environment dev
fi

cd "$ROOT"
unset PYTHONDONTWRITEBYTECODE # Or each process that a test starts compiles JAX's source again.
exec "$VENV/bin/python" -m pytest -q --numprocesses=2 --dist=loadfile "$@"
