"""The monitored metric: whether it is better low or high, and which one suits the targets."""

import re

from omegaconf import DictConfig

from stoker.console import log
from stoker.errors import UserError

_WORDS = {
    "min": "loss error err mae mse rmse rmsle mape smape nll perplexity ppl wer cer fid ece brier",
    "max": """accuracy acc f1 f1score auc auroc ap map precision recall sensitivity specificity iou
        miou dice jaccard kappa mcc r2 correlation corr pearson spearman psnr ssim bleu rouge""",
}
_MODES = {word: mode for mode, words in _WORDS.items() for word in words.split()}
_INSTEAD_OF_ACCURACY = {"tags": "val_map", "values": "val_mae"}


def mode_of(metric: object) -> str | None:
    """`min` or `max`, or None if the name does not say. In `dice_loss`, the last word decides."""
    if metric is None:  # The validation loss is monitored.
        return "min"
    words = re.findall(r"[a-z]+[0-9]*[a-z]*", str(metric).lower())
    if {"neg", "negative", "minus"} & set(words):
        return None
    modes = (_MODES.get(word) or _MODES.get(word.rstrip("0123456789")) for word in reversed(words))
    return next(filter(None, modes), None)


def check_mode(metric: object, mode: object) -> None:
    """Ask for a direction that is not known, and warn of one that goes against the name."""
    if mode is None:
        raise UserError(
            f"The name monitor.metric={metric} does not say whether low or high is better. "
            "Pass monitor.mode=min or monitor.mode=max."
        )
    if mode in ("min", "max") and (usual := mode_of(metric)) not in (None, mode):
        log.warning(
            f"monitor.mode={mode} keeps what looks like the worst {metric}. "
            f"If that is not meant, start a run with monitor.mode={usual}."
        )


def follow_targets(cfg: DictConfig, kind: str | None) -> bool:
    """Tags and values have no accuracy, so what watched it gets their own score instead.

    This returns whether the config has changed.
    """
    metric = _INSTEAD_OF_ACCURACY.get(kind or "")
    if metric is None or cfg.monitor.metric != "val_accuracy":
        return False
    for node in (*filter(None, (cfg.get("callbacks") or {}).values()), cfg.monitor):
        for key in ("metric", "monitor"):
            if node.get(key) == "val_accuracy":
                node.update({key: metric} | ({"mode": mode_of(metric)} if "mode" in node else {}))
    return True
