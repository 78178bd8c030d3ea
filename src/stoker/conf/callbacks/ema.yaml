# Validate and keep a moving average of the weights: for long or noisy runs.
ema:
  _target_: stoker.training.Ema
  decay: 0.999 # The most that it reaches. It starts lower, so that a short run is followed too.
