# All of the network trains, at one rate.
_target_: stoker.training.Full
