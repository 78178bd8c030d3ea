# A later group may choose the option of an earlier one: data chooses the model, and the model
# its optimiser. The command line wins over them all.
defaults:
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
run_dir: null # runs/<date>_<time>
resume: null # A run folder to continue. auto continues run_dir, or starts it.
tta: null # flip also shows the network each image's mirror, when scoring and predicting.
compile: false # Run the network through torch.compile.
save_minutes: 10 # Between saves of last.ckpt, which is also saved after each epoch.
checkpoint: null # A run folder or file: to score, to predict with, or to start training from.
input: null # What task=predict labels, or task=eval scores.
allow_targets: [] # Code that a checkpoint may name, beyond what these config files do.

run_id: null # Filled in. A tracker knows the run by it.
overrides: [] # Filled in from the command, for resume.

monitor: # What selects best.ckpt. The module's file may name the metric.
  metric: null # null takes the validation loss, if the module logs one.
  mode: ${mode_of:${.metric}} # min or max, from the metric's name.

inputs: # What the network expects of its images. A pretrained model's file replaces this.
  _target_: stoker.images.ModelInputs

hydra: # The tasks write the run folder themselves.
  output_subdir: null
  run:
    dir: .
