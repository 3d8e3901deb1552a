#!/usr/bin/env bash
# One run across several nodes, with one process on each that uses all of its GPUs:
#   sbatch --nodes=2 --gpus-per-node=4 launch/slurm.sh --config=hta:food101 --workdir=/shared/run
# Submit it from the checkout, after `PIB_EXTRAS=cuda12 launch/run.sh --version` has made the
# environment there (a login node has no GPU to detect). The work
# directory must be on a file system that every node sees. A requeued job resumes.
#SBATCH --job-name=pib
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

python=${PIB_VENV:-$SLURM_SUBMIT_DIR/.venv}/bin/python
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
coordinator=$first_node:$((20000 + SLURM_JOB_ID % 10000))
if [ -n "${SLURM_GPUS_ON_NODE:-}" ]; then
  export JAX_PLATFORMS=${JAX_PLATFORMS:-cuda,cpu} # Fails, rather than train on the CPUs.
fi

# The process number is known only inside each task, hence the inner shell.
srun --kill-on-bad-exit=1 bash -c 'exec "$@" --process_id="$SLURM_PROCID"' pib \
  "$python" -m pib_jax.main train "$@" --coordinator="$coordinator" --processes="$SLURM_NTASKS"
