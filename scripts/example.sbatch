#!/usr/bin/env bash
# Trains the bundled model on eight GPUs. Submit it with sbatch, with ddprun on PATH.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=1:00:00

# To let a program save itself two minutes before the limit, add: #SBATCH --signal=USR1@120
ddprun train "$@"
