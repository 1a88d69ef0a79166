# 1 device of 64 GB: Qwen3-0.6B learns from Qwen3-4B. Add --prompt-data.
model: Qwen/Qwen3-0.6B
teacher-model: Qwen/Qwen3-4B
nproc-per-node: 1
enable-thinking: false
num-rollout: 300
rollout-batch-size: 64
n-samples-per-prompt: 2
rollout-max-prompt-len: 1024
rollout-max-response-len: 2048
lr: 5.0e-6
save-interval: 50
