global-batch-size: 32
train-iters: 200
lr: 1.0e-3
split-dataset-ratio: 0.1
center-rewards-coefficient: 0.01
