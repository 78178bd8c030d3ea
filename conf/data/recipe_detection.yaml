# @package _global_
# Images with boxes in Pascal VOC's XML or COCO's JSON. experiment=detection trains on them.
defaults:
  - _recipe_images
  - override /module: recipe_detection
  - override /model: recipe_detection
  - override /augment: recipe_whole

data:
  _target_: stoker_project.recipes.detection.DetectionData
  image_dir: null # If the images are not under data.root.
  image_size: 320
  grid: upright # Or stored, if the boxes ignore the photos' EXIF orientation.
