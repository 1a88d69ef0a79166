global-batch-size: 32
train-iters: 150
lr: 5.0e-4
# Alone, DPO may make both answers less likely, and the model then says something else.
rpo-alpha: 0.2
