# Sourced by the other scripts. `make_environment EXTRAS` installs the project into a virtual
# environment, once, and sets $VENV. PYTHON chooses the interpreter, and PIB_VENV the folder.
# PIB_ACCELERATOR (cuda12, cuda13, tpu or cpu) chooses JAX's build, in place of looking for GPUs.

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

# A login node has no GPU, but its jobs will run in this environment.
slurm_has_gpus() {
  [[ "$(sinfo --noheader --format=%G 2>/dev/null)" == *gpu* ]]
}

installed() {
  compgen -G "$(printf %q "$VENV")/lib/*/site-packages/$1-*.dist-info" >/dev/null
}

# The cuDNN and NCCL of CUDA 12 and 13 go to the same paths, so an environment can hold only one.
installed_cuda() {
  if installed nvidia_cudnn_cu12; then
    echo cuda12
  elif installed nvidia_cudnn_cu13; then
    echo cuda13
  fi
}

refuse() {
  echo "$*" >&2
  exit 2
}

# Sets $ACCELERATOR for these extras. It moves $VENV if they cannot share the usual environment.
choose_accelerator() {
  local extras=$1 cuda
  ACCELERATOR=${PIB_ACCELERATOR:-}
  if [[ ",$extras," =~ ,(cuda12|cuda13|tpu), ]]; then
    ACCELERATOR=${BASH_REMATCH[1]}
  fi
  [[ "$ACCELERATOR" =~ ^(cuda12|cuda13|tpu|cpu)?$ ]] ||
    refuse "PIB_ACCELERATOR takes cuda12, cuda13, tpu or cpu, not $ACCELERATOR."
  cuda=$(installed_cuda)
  if [[ ",$extras," =~ ,(peer|oracles), ]] && ! installed torch; then
    [ "$ACCELERATOR" != cuda12 ] ||
      refuse "PyPI's PyTorch brings CUDA 13, which would overwrite parts of CUDA 12. Choose" \
        "cuda13, or first install a CUDA 12 build of torch and torchvision into $VENV."
    if [ "$cuda" = cuda12 ]; then
      VENV=$VENV/cuda13
      echo "PyTorch brings CUDA 13, so it gets an environment of its own: $VENV." >&2
    fi
    cuda=cuda13
  fi
  if [ -z "$ACCELERATOR" ]; then
    ACCELERATOR=cpu
    if has_nvidia_gpu || slurm_has_gpus; then
      ACCELERATOR=${cuda:-cuda12}
    fi
  elif [[ "$ACCELERATOR" == cuda* && "${cuda:-$ACCELERATOR}" != "$ACCELERATOR" ]]; then
    refuse "$VENV holds $cuda, which $ACCELERATOR would overwrite in part. Delete that folder," \
      "or name another in PIB_VENV."
  fi
}

make_environment() {
  local extras=$1 python stamp
  choose_accelerator "$extras"
  if [[ "$ACCELERATOR" != cpu && ",$extras," != *",$ACCELERATOR,"* ]]; then
    extras=${extras:+$extras,}$ACCELERATOR
  fi
  if [ ! -x "$VENV/bin/pip" ]; then
    python=$(find_python) || exit
    echo "Making $VENV with $("$python" --version)." >&2
    "$python" -m venv "$VENV"
  fi
  stamp=$VENV/.installed-$({ echo "$ROOT $extras"; cat "$ROOT/pyproject.toml"; } | cksum | cut -d' ' -f1)
  if [ ! -e "$stamp" ]; then
    echo "Installing pib_jax${extras:+[$extras]}; the first time takes a few minutes." >&2
    (cd "$ROOT" && "$VENV/bin/python" -m pip install --quiet --no-compile --editable ".${extras:+[$extras]}" >&2)
    touch "$stamp"
  fi
}
