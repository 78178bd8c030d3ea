# @package data
# The keys for the splits and the labels.
root: null # A folder that contains the splits, or the training split itself.
train: null # Use train, val and test to name each split separately.
val: null
test: null
val_share: 0.1 # The fraction of the training data that is held out if there is no validation split.
folds: null # The number of folds for k-fold cross-validation, in place of val_share.
fold: 0 # The fold that is used for validation.
targets: auto # Or classes, tags (multi-label classification) or values (regression).
classes: null # The class names in the order that you want, such as the order of grades.
ignore_labels: null # A list of labels whose samples are left out.
