# Sample every class equally often, as WeightedRandomSampler can. Samples of rare classes repeat.
_target_: stoker.loading.Weighted
power: 1.0
num_samples: null # The number of samples in an epoch. null uses the size of the split.
replacement: true
