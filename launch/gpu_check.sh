#!/usr/bin/env bash
# All that needs a GPU: bfloat16 against float32, cuDNN against XLA, and the benchmark.
# It installs and downloads nothing. Usage: [PYTHON=python] launch/gpu_check.sh [OUTPUT_FOLDER]
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

output=${1:-runs/gpu_check}
python=${PYTHON:-$VENV/bin/python}
command -v "$python" >/dev/null || python=python3
export PYTHONPATH=$ROOT${PYTHONPATH:+:$PYTHONPATH}

if ! "$python" -c 'import jax, sys; sys.exit(jax.default_backend() != "gpu")'; then
  echo "JAX sees no GPU. Run launch/run.sh once on a machine that has one, or set PYTHON." >&2
  exit 2
fi
peer=()
if "$python" -c 'import timm, torch; assert torch.cuda.is_available()' 2>/dev/null; then
  peer=(--peer)
fi

mkdir -p "$output"
speed() { "$python" -m pib_jax.main speed --train_prompts=50 "$@"; }
speed --agreement | tee "$output/agreement.txt"
speed --batch_size=64 ${peer[@]+"${peer[@]}"} --output="$output/speed.json" | tee "$output/speed.txt"
