# @package _global_
defaults: [custom]
data:
  train:
    _target_: my_data.Spectra
    folder: ${data.root}
