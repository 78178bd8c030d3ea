# @package module.metrics
# ROC AUC, averaged over the classes or labels that occur in the split.
auc:
  _target_: torchmetrics.AUROC
  average: none
