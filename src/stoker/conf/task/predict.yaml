# Predict labels and scores for input=PATH with a checkpoint, and write them to a CSV file.
_target_: stoker.tasks.run_predict
scores: best # all adds a score column for each class or label.
like: null # A sample submission file, as on Kaggle. submission.csv is written in its format.
