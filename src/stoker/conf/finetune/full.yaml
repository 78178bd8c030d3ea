# Train the whole network at one learning rate.
_target_: stoker.training.Full
