rm-type: math
max-turns: 2
rollout-max-response-len: 48
num-rollout: 40
rollout-batch-size: 8
n-samples-per-prompt: 6
lr: 3.0e-4
lr-decay-style: linear
