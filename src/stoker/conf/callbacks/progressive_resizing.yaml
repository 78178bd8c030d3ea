# Train on smaller images at first, which is faster. The network must take images of any size.
progressive_resizing:
  _target_: stoker.training.ProgressiveResizing
  scale: 0.66 # Of each side.
  share: 0.6 # Of the steps. The rest, and all scoring, are at full size.
