rm-type: math
max-turns: 2
rollout-max-response-len: 96
num-rollout: 12
rollout-batch-size: 6
n-samples-per-prompt: 6
lr: 1.0e-5
lr-decay-style: linear
