# @package _global_
# Threads against processes, each timed by task=bench.
defaults:
  - override /task: bench

hydra:
  sweeper:
    params:
      loader.engine: threads,processes
      loader.num_workers: 2,4
