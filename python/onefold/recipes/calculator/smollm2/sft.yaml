global-batch-size: 6
lr: 1.0e-4
lr-warmup-fraction: 0.1
