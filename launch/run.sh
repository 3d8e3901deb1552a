#!/usr/bin/env bash
# Makes the environment and runs the demo. With arguments, passes them to `pib` instead.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

extras=${PIB_EXTRAS:-}
benchmark='(^|[=/ ])((vtab|fgvc|hta|ladder|path_weighting|depth|length)(\.py)?([:/ ]|$)|tfds:)|^prepare '
if [[ "$*" =~ $benchmark ]]; then
  extras=${extras:+$extras,}tfds # A benchmark task may have to be built first.
fi
if [[ " $* " == *" --peer "* ]]; then
  extras=${extras:+$extras,}peer
fi
if [[ " $* " == *" --target"[=\ ]* && -z "${PIB_ACCELERATOR:-}" ]]; then
  cuda=$(installed_cuda) # Compiling for a card takes its packages, though not the card.
  extras=${extras:+$extras,}${cuda:-cuda12}
fi
if [ "${1:-}" = export ]; then
  extras=${extras:+$extras,}export
fi
make_environment "$extras"

[ $# -gt 0 ] || set -- "--config=$ROOT/configs/demo.py"
exec "$VENV/bin/python" -m pib_jax.main "$@"
