#!/usr/bin/env bash
# Train under Slurm. Before the time limit, checkpoint and go back into the queue.
# From the ppo_mpi folder: sbatch [SLURM FLAGS] scripts/slurm.sbatch RUN [FLAGS]
# LAUNCHER replaces mpirun, as in: LAUNCHER="srun --mpi=pmi2" sbatch ...
#
#SBATCH --job-name=ppo_mpi
#SBATCH --ntasks=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# The warning must leave time for one iteration and one checkpoint.
#SBATCH --signal=B:USR1@300
set -euo pipefail

if [[ $# -eq 0 || $1 == -* || -z ${SLURM_NTASKS:-} ]]; then
  echo "error: submit this as: sbatch scripts/slurm.sbatch RUN [FLAGS]" >&2
  exit 2
fi
run=$1
shift
# Slurm runs a copy of this file, so its own path says nothing about where the project is.
[ -d .venv/bin ] && export PATH="$PWD/.venv/bin:$PATH"
read -ra launcher <<<"${LAUNCHER:-mpirun}"

for word in "$@"; do
  if [[ $word == --out || $word == --out=* ]]; then
    echo "error: RUN names the folder that the job writes to. Leave out --out." >&2
    exit 2
  fi
done

warned='' stopping=''
trap 'warned=yes stopping=yes' USR1
trap 'stopping=yes' TERM # scancel must not requeue, and after pre-emption Slurm does so itself

# The same command line serves the first start and every restart.
(
  trap '' USR1 # should the warning reach the launcher too: it would kill Intel's
  exec "${launcher[@]}" -n "$SLURM_NTASKS" python -m ppo_mpi.train --resume="$run" "$@"
) &
job=$!
# Not every launcher passes a signal on, so the request to stop goes through the run folder. It
# fails until the run has started, and is then answered once the checkpoint is written.
while kill -0 "$job" 2>/dev/null; do
  [[ $stopping ]] || wait "$job" || true # a trapped signal ends `wait` early
  if [[ $stopping ]]; then
    python -m ppo_mpi.control "$run" stop 2>/dev/null && stopping='' || sleep 1 || true
  fi
done
status=0
wait "$job" || status=$?

if [[ $warned && $status -eq 0 ]] && ! grep -q '^ "status": "finished"' -- "$run/summary.json"; then
  echo "The time limit is near. Requeueing job $SLURM_JOB_ID."
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
