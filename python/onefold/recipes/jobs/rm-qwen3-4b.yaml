# 4 devices of 64 GB: a reward model. Add --dataset.
model: Qwen/Qwen3-4B
nproc-per-node: 4
max-length: 4096
global-batch-size: 64
lr: 5.0e-6
lr-warmup-fraction: 0.05
center-rewards-coefficient: 0.01
split-dataset-ratio: 0.02
eval-interval: 100
keep-best: eval/reward_accuracy
