# Score a checkpoint on its own test split, or on input=PATH.
_target_: stoker.tasks.run_eval
many_devices: true
