# Train on smaller images at first, which is faster. The network must accept any image size.
progressive_resizing:
  _target_: stoker.training.ProgressiveResizing
  scale: 0.66 # The fraction of the height and the width.
  share: 0.6 # The fraction of the steps with smaller images. Evaluation always uses the full size.
