# @package _global_
# Generated throws and how far they fly: a worked example of your own Dataset.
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
