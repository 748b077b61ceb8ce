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

job='' warned=''
# USR1 is the signal that every launcher passes on and then waits for.
stop() { [ -z "$job" ] || kill -USR1 "$job" 2>/dev/null || true; }
trap 'warned=yes; stop' USR1
trap stop TERM # scancel must not requeue, and after pre-emption Slurm does so itself

# The same command line serves the first start and every restart.
"${launcher[@]}" -n "$SLURM_NTASKS" python -m ppo_mpi.train --resume="$run" "$@" &
job=$!
# A trapped signal ends `wait` early.
while kill -0 "$job" 2>/dev/null; do wait "$job" || true; done
status=0
wait "$job" || status=$?

if [[ $warned && $status -eq 0 ]] && ! grep -q '^ "status": "finished"' -- "$run/summary.json"; then
  echo "The time limit is near. Requeueing job $SLURM_JOB_ID."
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
