# @package module.metrics
# The area under the ROC curve, as the mean over the classes or tags that the split has.
auc:
  _target_: torchmetrics.AUROC
  average: none
