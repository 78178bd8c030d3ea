# One CUDA GPU, in mixed precision. Fails at once if torch cannot use one.
defaults: [default]
accelerator: cuda
