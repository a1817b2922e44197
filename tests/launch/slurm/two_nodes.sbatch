#!/bin/bash

# Parameters
#SBATCH --account=lab
#SBATCH --array=INDICES
#SBATCH --chdir=/HERE
#SBATCH --constraint=ib
#SBATCH --cpus-per-task=32
#SBATCH --gpus-per-node=h100:8
#SBATCH --job-name=NAME
#SBATCH --mem=921600M
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --open-mode=append
#SBATCH --output=/HERE/out0/slurm/NAME_%a.log
#SBATCH --partition=gpu
#SBATCH --qos=long
#SBATCH --requeue
#SBATCH --time=20

# setup
check_setup() {
  (($1 == 0 || ${#BASH_SOURCE[@]} > 2)) || { echo "Meshrunner: setup failed with code $1 at: $setup_line"; exit "$1"; }
}
trap 'check_setup $?' ERR
setup_line='module load cuda'
module load cuda
check_setup $?
trap - ERR

# command
export SUBMITIT_EXECUTOR=slurm
srun --kill-on-bad-exit=1 --export=ALL --cpus-per-task=32 PYTHON -P -m runner.launch.slurm.job /HERE/out0/slurm/NAME.json
