# @package data
# The keys that any Dataset of your own has.
_target_: stoker.training.CustomDataModule
root: null # For your Dataset's settings, as ${data.root}.
train:
  _target_: ??? # Such as my_module.MyDataset. Its settings go beside this.
val: null
test: null
val_share: 0.1 # Of train, held out if there is no data.val.
folds: null # Or divide train into so many folds,
fold: 0 # of which this one validates.
classes: null # Their names or their number, if the Dataset has no `classes`.
collate_fn: null # Such as my_module.my_function.
sampler: ${sampler} # Or a PyTorch sampler's class, which is given the Dataset.
batch_sampler: null # Likewise.
cache: null # disk or memory makes each sample once. The Dataset may then draw nothing at random.
cache_dir: null # $STOKER_CACHE, or the user's cache folder.
cache_key: null # A name for this version of your data. With a key, the cache is kept between runs.
