# Shuffle at first, and balance the classes for the last part of training.
defaults: [weighted]
_target_: stoker.loading.Deferred
share: 0.3 # The fraction of the epochs, at the end, in which the classes are balanced.
epochs: ${trainer.max_epochs}
