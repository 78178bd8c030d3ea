# @package data
# The keys that all image data shares.
defaults: [_splits, _table]
_target_: stoker_project.data.images.ImageDataModule
path_column: null # In a list of images.
image_dir: null # Where the listed paths start. Looked for beside the list.
image_size: 224 # Or a height and a width, such as [128, 384].
store_size: auto # The shorter side that photos are reduced to: 8/7 of image_size. null keeps them whole.
store_format: raw # Or jpeg, for a cache a ninth of the size. It changes pixels a little.
channels: auto # The bands that the network is given. auto takes training's, and 3 for grey.
pixel_range: auto # [black, white] for images of more than 8 bits. auto takes training's extremes.
max_megapixels: 120
cache: auto # Or memory, disk, device or none.
cache_dir: null # $STOKER_CACHE, or the user's cache folder.
cache_disk_gb: null # A budget: what does not fit is decoded in every epoch.
cache_ram_gb: null # Holds this much of the cache in RAM.

augment: ${augment}
sampler: ${sampler}
inputs: ${inputs}
