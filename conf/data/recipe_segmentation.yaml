# @package _global_
# Images beside masks of the same stem. experiment=segmentation trains on them.
defaults:
  - _recipe_images
  - override /module: recipe_segmentation
  - override /model: recipe_segmentation
  - override /augment: recipe_whole

data:
  _target_: stoker_project.recipes.segmentation.SegmentationData
  image_dir: null # These two are needed only if the folders' names do not say which is which.
  mask_dir: null
  classes: null # Their names, from class 0 on.
  ignore: null # A void class, which is neither learnt nor scored: its number, name or colour.
  palette: null # Each class's grey or colour, such as [0, 255], or `numbers`. null works it out.
  grid: upright # Or stored, if the masks ignore the photos' EXIF orientation.
