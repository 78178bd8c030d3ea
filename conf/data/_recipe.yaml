# @package data
# The keys that the data of all recipes shares.
root: null # With null, a small generated sample stands in.
val_share: 0.1 # Of train, held out if there is no validation split.
folds: null # Or divide train into so many folds,
fold: 0 # of which this one validates.
on_error: raise # With skip, samples that cannot be read are listed and left out.
cache: auto # Or memory, disk or none.
cache_dir: null # $STOKER_CACHE, or the user's cache folder.

sampler: ${sampler}
inputs: ${inputs}
