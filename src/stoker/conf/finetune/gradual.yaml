# The head first, and then all of it, with lower rates further down.
_target_: stoker.training.Gradual
head_share: 0.2 # Of the steps, in which only the head trains.
head_rate: 10.0 # Times optim.lr.
lowest_rate: 0.1 # Times optim.lr, in the first layers.
