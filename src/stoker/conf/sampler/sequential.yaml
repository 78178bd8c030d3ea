# Visit every sample once in each epoch, without shuffling. Use it for debugging.
_target_: stoker.loading.Sequential
