# Write a checkpoint's labels and scores for input=PATH to a CSV.
_target_: stoker.tasks.run_predict
scores: best # all adds a column for each class or tag.
like: null # A sample submission, in whose shape submission.csv is written.
