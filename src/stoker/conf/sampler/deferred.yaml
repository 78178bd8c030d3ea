# Shuffle at first, and balance the classes for the last part of training.
defaults: [weighted]
_target_: stoker.loading.Deferred
share: 0.3 # Of the epochs.
epochs: ${trainer.max_epochs}
