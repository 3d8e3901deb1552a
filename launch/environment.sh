# Sourced by the other scripts. `make_environment EXTRAS` installs the project into a virtual
# environment, once, and sets $VENV. PYTHON chooses the interpreter, and PIB_VENV the folder.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENV=${PIB_VENV:-$ROOT/.venv}

supported() {
  "$1" -c 'import sys, venv, ensurepip; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
}

find_python() {
  local name
  # 3.14 comes last, since TensorFlow, which builds TFDS data sets, lags behind new releases.
  for name in ${PYTHON:+"$PYTHON"} python3.13 python3.12 python3.11 python3 python python3.14; do
    if supported "$name"; then
      echo "$name"
      return
    fi
    [ -z "${PYTHON:-}" ] || break
  done
  echo "pib_jax needs Python 3.11 or newer, with venv (Debian, Ubuntu: apt install python3-venv)." >&2
  echo "If you have one, name it: PYTHON=/path/to/python $0" >&2
  exit 2
}

has_nvidia_gpu() {
  nvidia-smi -L 2>/dev/null | grep -q '^GPU'
}

make_environment() {
  local extras=$1 python stamp
  if [ ! -x "$VENV/bin/pip" ]; then
    python=$(find_python) || exit
    echo "Making $VENV with $("$python" --version)." >&2
    "$python" -m venv "$VENV"
  fi
  if has_nvidia_gpu; then
    extras=${extras:+$extras,}cuda12
  fi
  stamp=$VENV/.installed-$({ echo "$ROOT $extras"; cat "$ROOT/pyproject.toml"; } | cksum | cut -d' ' -f1)
  if [ ! -e "$stamp" ]; then
    echo "Installing pib_jax${extras:+[$extras]}; the first time takes a few minutes." >&2
    (cd "$ROOT" && "$VENV/bin/python" -m pip install --quiet --no-compile --editable ".${extras:+[$extras]}" >&2)
    touch "$stamp"
  fi
}
