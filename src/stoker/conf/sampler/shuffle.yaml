# Every sample once an epoch, in a new order each time.
_target_: stoker.loading.Shuffle
