# Fit a model, then test its best checkpoint once.
_target_: stoker_project.train.train
trains: true
many_devices: true
