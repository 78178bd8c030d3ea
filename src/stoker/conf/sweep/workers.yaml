# @package _global_
# Workers, prefetching and pinning, each timed by task=bench.
defaults:
  - override /task: bench

hydra:
  sweeper:
    params:
      loader.num_workers: 0,2,4
      loader.prefetch_factor: 2,4
      loader.pin_memory: true,false
