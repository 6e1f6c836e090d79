#!/bin/bash
# Qwen2.5-32B on two nodes of two GPUs: sbatch examples/slurm.sh
# If the job stops at its time limit, submit it again, and it goes on from its checkpoint.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=8
#SBATCH --mem=200G
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@600
#SBATCH --requeue  # after pre-emption

# Every node must see this directory and the output directory.
export UNLEARN_CACHE="$PWD/runs/cache"

srun --kill-on-bad-exit python -m unlearn fit \
    --config configs/permu_tok.yaml --config configs/paper.yaml --config configs/models/qwen2.5-32b.yaml \
    --trainer.num_nodes "$SLURM_NNODES" --trainer.devices "$SLURM_NTASKS_PER_NODE" \
    --output_dir runs/qwen2.5-32b
