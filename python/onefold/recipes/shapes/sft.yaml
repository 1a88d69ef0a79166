global-batch-size: 32
train-iters: 250
lr: 2.0e-3
min-lr: 2.0e-4
lr-warmup-fraction: 0.1
# The tower starts from random weights too. GRPO then leaves it frozen.
freeze-vit: false
freeze-aligner: false
