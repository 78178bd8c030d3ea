# A multilayer perceptron for tabular data. The data sets its input and output sizes.
_target_: stoker_project.networks.mlp.MLP
width: 256
depth: 2
dropout: 0.0
