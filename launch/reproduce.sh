#!/usr/bin/env bash
# Does PIB help? Runs the ladder from VPT to routed PIB on VTAB-1k, and writes the paper's tables.
# The same command resumes. docs/vtab.md has the details.
#   launch/reproduce.sh [--quick] [--dry_run] [--workdir=DIR] [--config.KEY=VALUE ...]
# --quick        One task from each group, and no search: within an hour on an H100.
# --dry_run      Only says what is missing, and forecasts the hours.
# TFDS_DATA_DIR  Where the data goes. Default: ~/tensorflow_datasets.
# REHEARSE       If set, installs nothing and runs on the CPU, with the interpreter PYTHON.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

tasks=vtab usual=runs/reproduce workdir= dry_run= suite=(suite --config=ladder) own=()
for argument in "$@"; do
  case $argument in
    --quick)
      tasks=vtab/dtd,vtab/eurosat,vtab/smallnorb_ele usual=runs/reproduce_quick
      suite+=(--config.suite.learning_rates=)
      ;;
    --dry_run | --dry-run) dry_run=yes ;;
    --workdir=*) workdir=${argument#*=} ;;
    --config.suite.tasks=*) tasks=${argument#*=} ;;
    --config.data.root=*) export TFDS_DATA_DIR=${argument#*=} ;;
    --config.*=*) own+=("$argument") ;;
    *) refuse "$(sed -n '4,8s/^# *//p' "${BASH_SOURCE[0]}")" ;;
  esac
done
workdir=${workdir:-$usual}
suite+=(${own[@]+"${own[@]}"} "--workdir=$workdir")
IFS=, read -ra wanted <<<"$tasks"

if [ -n "${REHEARSE:-}" ]; then
  python=${PYTHON:-python3}
  export JAX_PLATFORMS=cpu PYTHONPATH=$ROOT${PYTHONPATH:+:$PYTHONPATH}
else
  make_environment tfds
  python=$VENV/bin/python
fi
pib() { "$python" -m pib_jax.main "$@"; }

echo "== The data. A task that lacks its files is left out; add them, and repeat this command."
pib prepare "${wanted[@]}" --dry_run
echo "== The runs"
# A job on Slurm is forecast for an H100, with no card at hand. This submits nothing.
pib "${suite[@]}" "--config.suite.tasks=$tasks" --dry_run \
  --config.suite.executor=slurm --config.suite.jobs=1 2>&1 |
  grep -v -e ', seed [0-9]*$' -e '^Missing '
[ -z "$dry_run" ] || exit 0
[[ -n "${REHEARSE:-}" || "$ACCELERATOR" != cpu ]] ||
  refuse "This machine has no GPU, and a CPU would take weeks."

echo "== Preparing"
prepared=$(pib prepare "${wanted[@]}") || true
echo "$prepared" | grep -E '^[^ ]+: (ready|FAILED)' || true
ready=$(echo "$prepared" | sed -n 's/: ready (.*//p' | paste -sd, -)
[ -n "$ready" ] || refuse "No task could be prepared."

echo "== Training"
status=0
pib "${suite[@]}" "--config.suite.tasks=$ready" || status=$?
echo "$prepared" | sed -n 's/^\(.*\): FAILED$/Left out, for want of its data: \1/p'
[ ! -e "$workdir/paper.tex" ] || echo "The paper's tables are in $workdir/paper.tex."
exit $status
