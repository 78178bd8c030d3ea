# Train on the GPU of an Apple silicon Mac.
defaults: [default]
accelerator: mps
