# @package _global_
# Every loader preset, each timed by task=bench.
defaults:
  - override /task: bench

hydra:
  sweeper:
    params:
      loader: auto,windows_safe,single,small_data,low_memory,heavy_augment,aggressive
