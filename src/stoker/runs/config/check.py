"""Check a config's values against the annotations of the code that receives them."""

import re
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from annotated_types import Ge, Gt, Lt
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from pydantic import Field

from stoker.core.annotations import check_value, parameters_of
from stoker.core.console import log
from stoker.core.errors import UserError, did_you_mean, imported
from stoker.core.project import current_project
from stoker.upgrade import current_name

_WORDS = {
    "min": "loss error err mae mse rmse rmsle mape smape nll perplexity ppl wer cer fid ece brier",
    "max": """accuracy acc f1 f1score auc auroc ap map precision recall sensitivity specificity iou
        miou dice jaccard kappa mcc r2 correlation corr pearson spearman psnr ssim bleu rouge""",
}
_MODES = {word: mode for mode, words in _WORDS.items() for word in words.split()}
_INSTEAD_OF_ACCURACY = {"tags": "val_map", "values": "val_mae"}

_WITHOUT_TARGET: dict[str, Any] = {
    "seed": Annotated[int, Ge(0), Lt(2**32)],
    "task.seconds": Annotated[float, Gt(0)] | None,
    "task.name": Annotated[str, Field(pattern=r"^\w[\w-]*$")] | None,
    "task.scores": Literal["best", "all"] | None,
    "task.format": Literal["onnx", "safetensors"] | None,
    "task.steps": Annotated[int, Ge(20)] | None,
    "tta": Literal["flip"] | None,
    "compile": bool,
    "save_minutes": Annotated[float, Ge(0)],
    "allow_targets": list[str],
    "trainer.num_nodes": Annotated[int, Ge(1)],
    "monitor.metric": str | None,
    "monitor.mode": Literal["min", "max"],
    "trainer.max_epochs": Annotated[int, Ge(-1)] | None,
    "trainer.max_steps": Annotated[int, Ge(-1)],
    "trainer.accumulate_grad_batches": Annotated[int, Ge(1)],
    "trainer.limit_train_batches": Annotated[float, Gt(0)] | None,
    "trainer.limit_val_batches": Annotated[float, Ge(0)] | None,
    "trainer.limit_test_batches": Annotated[float, Ge(0)] | None,
}


def mode_of(metric: object) -> str | None:
    """Infer "min" or "max" from a metric's name, or return None if the name does not say.

    The last known word decides, so `dice_loss` is "min".
    """
    if metric is None:
        # The validation loss is monitored.
        return "min"
    words = re.findall(r"[a-z]+[0-9]*[a-z]*", str(metric).lower())
    if {"neg", "negative", "minus"} & set(words):
        return None
    modes = (_MODES.get(word) or _MODES.get(word.rstrip("0123456789")) for word in reversed(words))
    return next(filter(None, modes), None)


def check_mode(metric: object, mode: object) -> None:
    """Raise a `UserError` if `monitor.mode` is unknown, and warn if it contradicts the metric."""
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
    """Replace `val_accuracy` in the monitor and the callbacks if the task has no accuracy.

    Multi-label classification uses `val_map`, and regression uses `val_mae`. Returns True if the
    config was changed.
    """
    metric = _INSTEAD_OF_ACCURACY.get(kind or "")
    if metric is None or cfg.monitor.metric != "val_accuracy":
        return False
    for node in (*filter(None, (cfg.get("callbacks") or {}).values()), cfg.monitor):
        for key in ("metric", "monitor"):
            if node.get(key) == "val_accuracy":
                node.update({key: metric} | ({"mode": mode_of(metric)} if "mode" in node else {}))
    return True


def check_config(cfg: DictConfig) -> None:
    """Raise a `UserError` for a missing value, or a value that its annotation does not allow."""
    try:
        plain: Any = OmegaConf.to_container(cfg, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key} has no value. Pass {error.full_key}=...") from error
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        hint = " Choose a model and augmentation that suit this data." if "'data." in cause else ""
        raise UserError(f"{error.full_key} cannot be resolved: {cause}.{hint}") from error
    check_mode(OmegaConf.select(cfg, "monitor.metric"), OmegaConf.select(cfg, "monitor.mode"))
    for key, hint in _WITHOUT_TARGET.items():
        value = OmegaConf.select(cfg, key)
        check_value(key, OmegaConf.to_object(value) if OmegaConf.is_config(value) else value, hint)
    # Check `data` first. Other groups interpolate its keys, and an error should name the original
    # key.
    for key in sorted(plain, key=lambda key: key != "data"):
        _check_node(key, plain[key])


def _check_node(key: str, node: Any) -> None:
    if not isinstance(node, dict):
        return
    if "_target_" in node:
        name = str(node["_target_"])
        target, package = locate(key, name), name.partition(".")[0]
        # Third-party annotations may not be meant strictly. A task takes the whole config, not its
        # keys as arguments.
        if package in ("stoker", current_project().package) and key != "task":
            _check_arguments(key, node, target, is_engine=package == "stoker")
    for name, value in node.items():
        _check_node(f"{key}.{name}", value)


def _check_arguments(key: str, node: dict[str, Any], target: Any, is_engine: bool) -> None:
    hints, open_ended = parameters_of(target)
    for name, value in node.items():
        if name not in hints and not name.startswith("_") and not open_ended:
            hint = did_you_mean(name, hints, f"{key}.") or " Remove it."
            raise UserError(f"{node['_target_']} takes no {key}.{name}.{hint}")
        items = value if isinstance(value, list) else [value]
        # A dict is instantiated later, so it cannot be checked against the annotation yet.
        is_built = any(isinstance(item, dict) for item in items)
        if name in hints and not is_built and (is_engine or _is_scalar(hints[name])):
            check_value(f"{key}.{name}", value, hints[name])


def _is_scalar(hint: Any) -> bool:
    """Return True if the annotation is a scalar type, a `Literal` or an `Annotated` type.

    YAML has no tuples or paths, so only these annotations are enforced in the project's code.
    """
    origin, parts = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return all(map(_is_scalar, parts))
    return origin in (Annotated, Literal) or hint in (bool, int, float, str, NoneType)


def locate(key: str, target: str) -> Callable[..., Any]:
    """Import the class or function `target`, which is the `_target_` under `key`."""
    try:
        return imported(target)
    except (ImportError, AttributeError, ValueError) as error:
        fix = f" It is now {today}." if (today := current_name(target)) != target else ""
        raise UserError(f"{key}._target_={target} cannot be imported: {error}.{fix}") from error
