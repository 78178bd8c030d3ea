# Plot the loss against a rising learning rate, and suggest one.
_target_: stoker.tasks.run_lr_find
steps: 100
takes_network: true # That of checkpoint=, if one is given.
