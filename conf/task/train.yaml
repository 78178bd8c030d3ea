# Fit a model, then test its best checkpoint once.
_target_: stoker.tasks.train.train
trains: true
many_devices: true
