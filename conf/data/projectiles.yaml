# @package _global_
# An example of a custom Dataset: generated throws, with the distance as the regression target.
defaults:
  - _custom
  - override /model: mlp
  - override /module: regressor
  - override /augment: null

data:
  train:
    _target_: stoker_project.data.projectiles.Projectiles
    count: 8000
    seed: 1
  test:
    _target_: stoker_project.data.projectiles.Projectiles
    count: 1000
    seed: 2
