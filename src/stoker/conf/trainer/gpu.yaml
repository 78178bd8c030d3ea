# Train on one CUDA GPU in mixed precision. The run fails at once if torch cannot use a GPU.
defaults: [default]
accelerator: cuda
