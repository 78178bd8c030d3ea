# A later group may choose the option of an earlier one: data chooses the model, and the model
# its optimiser. The command line wins over them all.
defaults:
  - _self_
  - task: train
  - trainer: default
  - optim: adamw
  - model: cifar_resnet
  - augment: cifar
  - sampler: shuffle
  - loader: auto
  - data: cifar
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
run_dir: null # runs/<date>_<time>

module: # The LightningModule around the network.
  _target_: stoker.models.classifier.Classifier
  label_smoothing: 0.1

monitor: # What selects best.ckpt.
  metric: val_accuracy
  mode: max

inputs: # What the network expects of its images. A pretrained model's file replaces this.
  _target_: stoker.images.device.ModelInputs

hydra: # Stoker writes the run folder itself.
  output_subdir: null
  run:
    dir: .
