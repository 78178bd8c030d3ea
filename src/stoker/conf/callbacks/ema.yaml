# Validate and save an exponential moving average (EMA) of the weights. Use it for long or noisy runs.
ema:
  _target_: stoker.training.Ema
  decay: 0.999 # The highest decay. The decay starts lower, so that EMA also works in a short run.
