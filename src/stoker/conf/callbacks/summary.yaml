# Print the network's layers. Copy this file into conf/callbacks to add your own callback.
summary:
  _target_: lightning.pytorch.callbacks.RichModelSummary
  max_depth: 3
