rm-type: math
num-rollout: 120
rollout-batch-size: 20
n-samples-per-prompt: 12
rollout-max-response-len: 10
rollout-temperature: 1.5
lr: 5.0e-4
