# Evaluate a checkpoint on its run's test split, or on input=PATH.
_target_: stoker.tasks.run_eval
many_devices: true
