# @package data
# The keys that all image data shares.
_target_: stoker_project.data.images.ImageDataModule
root: null # Holds the splits, or is the training split.
train: null # Splits named one by one.
val: null
test: null
val_share: 0.1 # Of train, held out if there is no validation split.
image_size: 224
store_size: auto # The shorter side that photos are reduced to: 8/7 of image_size. null keeps them whole.
max_megapixels: 120
cache: auto # Or memory, disk or none.
cache_dir: null # $STOKER_CACHE, or the user's cache folder.
cache_disk_gb: null # A budget: what does not fit is decoded in every epoch.
cache_ram_gb: null # Holds this much of the cache in RAM.
on_error: raise # Or skip.

augment: ${augment}
sampler: ${sampler}
inputs: ${inputs}
