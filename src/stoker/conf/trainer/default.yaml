# Train on one device: a GPU if there is one, or else the CPU.
# These are arguments of lightning.Trainer. To add another, write it as in +trainer.deterministic=true.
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
precision: auto # Mixed precision on a CUDA GPU or on a CPU with bfloat16 instructions, or else 32-true.
accumulate_grad_batches: 1
gradient_clip_val: null
profiler: null # The value `pytorch` writes a profiler trace into the run folder.
