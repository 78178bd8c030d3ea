# @package _global_
# Images with boxes in Pascal VOC, COCO, YOLO or LabelMe format, for experiment=detection.
defaults:
  - _recipe_images
  - override /module: recipe_detection
  - override /model: recipe_detection
  - override /augment: recipe_whole

data:
  _target_: stoker_project.recipes.detection.DetectionData
  image_dir: null # The folder of the images, if they are not under data.root.
  image_size: 320
  grid: upright # Pass `stored` if the boxes ignore the EXIF orientation of the photos.
