# Train the head first, and then the whole network, with lower learning rates for earlier layers.
_target_: stoker.training.Gradual
head_share: 0.2 # The fraction of the steps in which only the head trains.
head_rate: 10.0 # The head's learning rate, as a multiple of optim.lr.
lowest_rate: 0.1 # The learning rate of the first layers, as a multiple of optim.lr.
