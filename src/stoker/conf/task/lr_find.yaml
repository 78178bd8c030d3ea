# Learning rate finder: plot the loss against a rising learning rate, and suggest a value.
_target_: stoker.tasks.run_lr_find
steps: 100
takes_network: true # With checkpoint=, start from that checkpoint's network.
