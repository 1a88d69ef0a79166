global-batch-size: 30
lr: 3.0e-3
min-lr: 1.0e-4
lr-warmup-fraction: 0.1
