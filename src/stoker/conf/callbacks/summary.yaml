# List the network's layers. Copy this file to add a callback of your own.
summary:
  _target_: lightning.pytorch.callbacks.RichModelSummary
  max_depth: 3
