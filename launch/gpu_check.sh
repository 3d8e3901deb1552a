#!/usr/bin/env bash
# All that needs a GPU, in parts. Each runs whatever became of the others, for 290 seconds at most.
# It downloads nothing. summary.txt has the verdicts, and the exit status is 1 if any part failed.
#   launch/gpu_check.sh [OUTPUT_FOLDER [PART ...]]
#
# attention           cuDNN against float32, from 56 px to ViT-L at 384 px.
# agreement, weights  A bfloat16 step against float32, on a random ViT-B/16 and on BACKBONE.
# training            A real run, killed after its first checkpoint, resumed and evaluated.
# loader              The device's random crops against Pillow's, and their rate.
# suite               Two methods, their table and their diagnostics.
# speed, peer         Speed at batch 64, alone and beside PyTorch.
# forecast            The H100 forecast, to hold against `speed`.
#
# PYTHON        The interpreter. For `peer`, name one with PyTorch.
# WHEELS        A folder of wheels that it lacks, such as ml_collections, clu, google-crc32c, msgspec,
#               chardet, python-calamine and defusedxml. They are unpacked into the output folder.
# BACKBONE      Real weights on this machine: a short name or a path. Default: dinov2_s14. Without
#               them, `weights` is skipped, and the runs use a small random ViT.
# PART_SECONDS  Another time limit.
# REHEARSE      If set, the parts run on the CPU, at a tiny size.
set -uo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

output=${1:-runs/gpu_check}
parts=("${@:2}")
[ $# -gt 1 ] || parts=(attention agreement weights training loader suite speed peer forecast)
python=${PYTHON:-$VENV/bin/python}
command -v "$python" >/dev/null || python=python3
export PYTHONPATH=$ROOT${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1
export XLA_PYTHON_CLIENT_PREALLOCATE=false # A part and the runs that it starts share the card.

if [ -n "${REHEARSE:-}" ]; then
  export JAX_PLATFORMS=cpu
elif ! "$python" -c 'import jax, sys; sys.exit(jax.default_backend() != "gpu")'; then
  refuse "JAX sees no GPU. Run launch/run.sh once on a machine that has one, or set PYTHON."
fi
mkdir -p "$output" || exit 2
if [ -n "${WHEELS:-}" ]; then
  for wheel in "$WHEELS"/*.whl; do
    "$python" -m zipfile --extract "$wheel" "$output/packages" || refuse "Cannot unpack $wheel."
  done
  PYTHONPATH=$PYTHONPATH:$(cd "$output/packages" && pwd)
fi

failed=0
: >"$output/summary.txt"
for part in "${parts[@]}"; do
  echo "== $part"
  began=$SECONDS
  timeout --kill-after=5 "${PART_SECONDS:-290}" \
    "$python" "$ROOT/launch/gpu_parts.py" "$part" "$output" 2>&1 | tee "$output/$part.txt"
  case ${PIPESTATUS[0]} in
    0) verdict=passed ;;
    77) verdict=skipped ;;
    124 | 137) verdict="FAILED (out of time, or killed)" failed=1 ;;
    *) verdict=FAILED failed=1 ;;
  esac
  echo "$part: $verdict after $((SECONDS - began)) s" >>"$output/summary.txt"
done
echo "== summary"
cat "$output/summary.txt"
exit $failed
