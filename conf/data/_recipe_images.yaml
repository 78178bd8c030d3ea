# @package data
# The keys that the recipes for images share.
defaults: [_recipe]
image_size: 224 # Or a height and a width, such as [384, 512].
store_size: auto # The shorter side that photos are reduced to: 8/7 of image_size. null keeps them whole.
store_format: raw # Or jpeg, for a cache a ninth of the size. It changes pixels a little.
channels: auto # The bands that the network is given. auto takes training's, and 3 for grey.
pixel_range: auto # [black, white] for images of more than 8 bits. auto takes training's extremes.

augment: ${augment}
