# The keys that every run has. To change a default, set the key in your conf/config.yaml.
run_dir: null # The folder for the run's results. The default is runs/<date>_<time>.
resume: null # A run folder to resume. auto resumes run_dir, or starts it if it is new.
save_minutes: 10 # The time between saves of last.ckpt, which is also saved after each epoch.
checkpoint: null # A run folder or a .ckpt file to evaluate, predict with, export or fine-tune.
input: null # The data for task=predict or task=eval.
allow_targets: [] # Classes and functions that a checkpoint may name, besides those in config files.

run_id: null # Stoker sets this. Experiment trackers identify the run by it.
overrides: [] # Stoker stores the command's overrides here, for resuming.

monitor: # The metric that selects best.ckpt. A file in conf/module usually sets it.
  metric: null # null uses the validation loss, if the module logs it.
  mode: ${mode_of:${.metric}} # min or max. The default is inferred from the metric's name.

inputs: # The preprocessing that the network expects. A pretrained model's file replaces this.
  _target_: stoker.images.ModelInputs

hydra: # Stoker writes the run folder, so Hydra's output folder is turned off.
  output_subdir: null
  run:
    dir: .
