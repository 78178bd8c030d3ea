# @package _global_
# Banking77 from data.root=PATH, a folder with train.csv and test.csv: 92.5% test accuracy.
defaults:
  - override /data: text

data:
  root: ???
