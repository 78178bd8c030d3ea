# Every class equally often: rare samples come again and again.
_target_: stoker.loading.Weighted
power: 1.0
num_samples: null # In an epoch. null is the size of the split.
replacement: true
