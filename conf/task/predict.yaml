# Write a checkpoint's labels and scores for input=PATH to a CSV.
_target_: stoker.tasks.predict.predict
