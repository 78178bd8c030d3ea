# @package _global_
# Compare the speed of the loader presets.
defaults:
  - override /task: bench

hydra:
  sweeper:
    params:
      loader: auto,windows_safe,single,small_data,low_memory,heavy_augment,aggressive
