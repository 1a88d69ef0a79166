# 2 devices of 32 GB: DPO with LoRA. Add --dataset.
model: Qwen/Qwen2.5-7B-Instruct
train-type: lora
nproc-per-node: 2
max-length: 2048
global-batch-size: 32
lr: 1.0e-5
lr-warmup-fraction: 0.1
rpo-alpha: 0.2
split-dataset-ratio: 0.02
eval-interval: 100
save-interval: 100
