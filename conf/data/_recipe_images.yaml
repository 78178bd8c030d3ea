# @package data
# The keys that the recipes for images share.
defaults: [_recipe]
image_size: 224
channels: auto # The bands that the network is given. auto takes training's, and 3 for grey.
pixel_range: auto # [black, white] for images of more than 8 bits. auto takes training's extremes.

augment: ${augment}
