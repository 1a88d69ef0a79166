# 8 devices of 64 GB. Add --dataset.
model: Qwen/Qwen3-4B
rope-scaling: {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 32768}
nproc-per-node: 8
context-parallel-size: 8
recompute-granularity: full
packing: true
max-length: 131072
global-batch-size: 4
lr: 1.0e-5
min-lr: 1.0e-6
lr-warmup-fraction: 0.05
save-interval: 100
