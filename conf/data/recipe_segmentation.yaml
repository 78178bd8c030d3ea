# @package _global_
# Images with mask files, or with polygons in COCO, YOLO or LabelMe format, for experiment=segmentation.
defaults:
  - _recipe_images
  - override /module: recipe_segmentation
  - override /model: recipe_segmentation
  - override /augment: recipe_whole

data:
  _target_: stoker_project.recipes.segmentation.SegmentationData
  image_dir: null # The folder of the images, if its name does not identify it.
  mask_dir: null # The folder of the masks, likewise.
  classes: null # The class names, starting with class 0.
  ignore: null # The number, name or colour of a void class, which is neither trained on nor scored.
  palette: null # The grey value or colour of each class, such as [0, 255], or `numbers`. null detects it.
  grid: upright # Pass `stored` if the masks ignore the EXIF orientation of the photos.
