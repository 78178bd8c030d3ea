# One device, the best that there is.
# These are arguments of lightning.Trainer. Add any other as in +trainer.deterministic=true.
max_epochs: 10
max_steps: -1
limit_train_batches: null
limit_val_batches: null
limit_test_batches: null
accelerator: auto
devices: 1
num_nodes: 1
strategy: auto
sync_batchnorm: false
precision: auto # Mixed on a CUDA GPU or a CPU with bfloat16 instructions, else 32-true.
accumulate_grad_batches: 1
gradient_clip_val: null
profiler: null # pytorch writes a trace into the run folder.
