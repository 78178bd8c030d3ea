# Visit every sample once in each epoch, in a new random order.
_target_: stoker.loading.Shuffle
