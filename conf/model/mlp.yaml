# A few dense layers: for rows of numbers. Its sizes follow from the data.
_target_: stoker_project.networks.mlp.MLP
width: 256
depth: 2
dropout: 0.0
