num-rollout: 200
rollout-batch-size: 40
n-samples-per-prompt: 1
rollout-max-response-len: 10
lr: 3.0e-3
lr-decay-style: linear
# A student from random weights must first cover all that the teacher says. The reverse KL lets it settle early.
beta: 0
