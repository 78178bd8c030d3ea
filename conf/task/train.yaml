# Train a model, then evaluate its best checkpoint on the test split.
_target_: stoker_project.train.train
trains: true
many_devices: true
