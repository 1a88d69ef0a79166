# 16 devices of 64 GB, which all train and sample. Add --prompt-data.
model: Qwen/Qwen3.5-35B-A3B
resource: {actor: [1, 16]}
tensor-model-parallel-size: 2
context-parallel-size: 4
expert-model-parallel-size: 16
optimizer-cpu-offload: true
recompute-granularity: full
rm-type: dapo
num-rollout: 1000
rollout-batch-size: 32
rollout-max-response-len: 32768
save-interval: 50
max-ckpt-to-keep: 1
max-restarts: 3
