# For uncached photos on Linux: NVIDIA DALI decodes and augments, on the GPU if there is one.
defaults: [auto]
backend: stoker.data.DaliEngine
prefer:
  cache: none
