# NVIDIA DALI decodes and augments, on the GPU if there is one: for uncached photos on Linux.
defaults: [auto]
backend: stoker.data.DaliEngine
prefer:
  cache: none
