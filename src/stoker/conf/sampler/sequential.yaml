# Every sample once an epoch, in the split's own order: for debugging.
_target_: stoker.loading.Sequential
