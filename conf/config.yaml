# The default option of each config group. `python train.py --help` lists the other options.
# A later group may choose the option of an earlier group. For example, `data` chooses the model,
# and `model` chooses the optimizer. The command line overrides all of these choices.
defaults:
  - _run # Built-in keys, such as run_dir, resume, checkpoint and monitor.
  - _self_
  - task: train
  - loader: auto
  - trainer: default
  - logger: csv
  - callbacks: null
  - module: classifier
  - optim: adamw
  - model: cifar_resnet
  - augment: cifar
  - sampler: shuffle
  - data: cifar
  - finetune: full
  - metrics: null
  - correction: null
  - experiment: null
  - sweep: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
tta: null # Test-time augmentation. flip also passes the mirrored image in evaluation and prediction.
compile: false # true runs the network through torch.compile.
