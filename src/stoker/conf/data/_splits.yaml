# @package data
# Where the splits are, and what validates if the data has no split for that.
root: null # Holds the splits, or is the training split.
train: null # Splits named one by one.
val: null
test: null
val_share: 0.1 # Of train, held out if there is no validation split.
folds: null # Or divide train into so many folds,
fold: 0 # of which this one validates.
targets: auto # Or classes, tags (several a sample) or values.
classes: null # A list of them in the order that you want, such as that of grades.
ignore_labels: null # A list of labels whose samples are left out.
