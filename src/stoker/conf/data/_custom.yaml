# @package data
# The keys for training on your own Dataset.
_target_: stoker.training.CustomDataModule
root: null # Your Dataset's arguments can refer to this path as ${data.root}.
train:
  _target_: ??? # Your class, such as my_module.MyDataset. Put its arguments below this line.
val: null
test: null
val_share: 0.1 # The fraction of the training data that is held out if there is no data.val.
folds: null # The number of folds for k-fold cross-validation, in place of val_share.
fold: 0 # The fold that is used for validation.
classes: null # The class names or the number of classes, if the Dataset has no `classes`.
collate_fn: null # A function's name, such as my_module.my_function.
sampler: ${sampler} # Or the name of a PyTorch sampler class, which receives the Dataset.
batch_sampler: null # The name of a PyTorch batch sampler class.
cache: null # disk or memory computes each sample once. The Dataset must then use no random numbers.
cache_dir: null # The default is $STOKER_CACHE, or else your user cache folder.
cache_key: null # A name for this version of your data. With a key, the cache is kept between runs.
