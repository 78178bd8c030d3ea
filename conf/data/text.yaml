# @package _global_
# Your own texts, in CSV, TSV, JSON Lines, Parquet or plain lines: data.root=PATH.
defaults:
  - _text
  - override /model: transformer
  - override /augment: null

loader:
  batch_size: 32

trainer:
  max_epochs: 4
