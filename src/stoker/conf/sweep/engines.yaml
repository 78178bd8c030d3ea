# @package _global_
# Compare the speed of worker threads and worker processes.
defaults:
  - override /task: bench

hydra:
  sweeper:
    params:
      loader.engine: threads,processes
      loader.num_workers: 2,4
