# @package _global_
# Run a few batches of each split, to check in seconds that a command works.
trainer:
  max_epochs: 1
  limit_train_batches: 4
  limit_val_batches: 2
  limit_test_batches: 2
