# Score a checkpoint on its own test split, or on input=PATH.
_target_: stoker.tasks.evaluate.evaluate
many_devices: true
