# The GPU of Apple silicon.
defaults: [default]
accelerator: mps
