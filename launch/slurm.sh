#!/usr/bin/env bash
# One run across several nodes, with one process on each that uses all of its GPUs:
#   sbatch --nodes=2 --gpus-per-node=4 launch/slurm.sh --config=hta:food101 --workdir=/shared/run
# Submit it from the checkout, after `launch/run.sh prepare TASK` has made the environment and
# fetched the data. The work directory must be on a file system that every node sees. A requeued
# job resumes, and one whose GPUs JAX cannot use stops.
#SBATCH --job-name=pib
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

python=${PIB_VENV:-$SLURM_SUBMIT_DIR/.venv}/bin/python
if [ ! -x "$python" ]; then
  echo "There is no $python. Run launch/run.sh --version in the checkout, or set PIB_VENV." >&2
  exit 2
fi
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
coordinator=$first_node:$((20000 + SLURM_JOB_ID % 10000))

# Some versions of Slurm do not pass this from sbatch to srun, and a task would get one core.
[ -z "${SLURM_CPUS_PER_TASK:-}" ] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK

# srun tells each task its number and how many there are, hence the inner shell. Out here, some
# clusters leave SLURM_NTASKS unset.
srun --kill-on-bad-exit=1 \
  bash -c 'exec "$@" --processes="$SLURM_STEP_NUM_TASKS" --process_id="$SLURM_PROCID"' pib \
  "$python" -m pib_jax.main train "$@" --coordinator="$coordinator"
