# A later group may choose the option of an earlier one: data chooses the model, and the model
# its optimiser. The command line wins over them all.
defaults:
  - _self_
  - task: train
  - trainer: default
  - module: classifier
  - optim: adamw
  - model: cifar_resnet
  - augment: cifar
  - sampler: shuffle
  - loader: auto
  - data: cifar
  - correction: null
  - experiment: null
  - sweep: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
run_dir: null # runs/<date>_<time>

inputs: # What the network expects of its images. A pretrained model's file replaces this.
  _target_: stoker.images.device.ModelInputs

hydra: # Stoker writes the run folder itself.
  output_subdir: null
  run:
    dir: .
