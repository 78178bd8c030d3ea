# @package data
# The keys that every image data option has.
defaults: [_splits, _table]
_target_: stoker_project.data.images.ImageDataModule
path_column: null # The column of image paths, for data=image_list.
image_dir: null # The folder that the listed paths are relative to. null searches beside the table.
image_size: 224 # Or a height and a width, such as [128, 384].
store_size: auto # The shorter side of cached images. auto is 8/7 of image_size, and null keeps the full size.
store_format: raw # jpeg makes the cache about nine times smaller, and changes pixel values slightly.
channels: auto # The number of input channels. auto follows the training images, and uses 3 for grayscale.
pixel_range: auto # [black, white] for images of more than 8 bits. auto uses the training split's range.
max_megapixels: 120
cache: auto # Or memory, disk, device or none.
cache_dir: null # The default is $STOKER_CACHE, or else your user cache folder.
cache_disk_gb: null # A limit on the cache's size. Images that do not fit are decoded in every epoch.
cache_ram_gb: null # How much of the cache is kept in RAM.

augment: ${augment}
sampler: ${sampler}
inputs: ${inputs}
