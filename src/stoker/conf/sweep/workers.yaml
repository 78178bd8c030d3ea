# @package _global_
# Compare the speed of several values of num_workers, prefetch_factor and pin_memory.
defaults:
  - override /task: bench

hydra:
  sweeper:
    params:
      loader.num_workers: 0,2,4
      loader.prefetch_factor: 2,4
      loader.pin_memory: true,false
