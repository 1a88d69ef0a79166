rm-type: exact
num-rollout: 80
rollout-batch-size: 20
n-samples-per-prompt: 12
rollout-max-response-len: 3
rollout-temperature: 1.5
lr: 5.0e-4
# It keeps the model trying a shape where it has always named a colour.
entropy-coef: 0.1
lr-decay-style: linear
