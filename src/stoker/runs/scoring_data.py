"""Load the data that a checkpoint scores or predicts on, preprocessed as in training."""

import re
from functools import cache
from typing import Any

from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from omegaconf import DictConfig, OmegaConf

from stoker.cache.cache import cache_folder
from stoker.core.annotations import class_made_by, parameters_of
from stoker.core.console import as_command, log
from stoker.core.errors import UserError, some_of
from stoker.core.paths import PLACE_KEYS, is_url
from stoker.loading.context import NewInput
from stoker.readers.array_files import is_array_file
from stoker.runs import build
from stoker.runs.config.check import locate
from stoker.runs.config.compose import compose
from stoker.runs.config.overrides import escaped, from_plain, hidden_keys, to_plain
from stoker.runs.stored import StoredRun, fixed_by_training, models_in
from stoker.training.datamodule import DataModule
from stoker.training.plain_data import Data

_ARRAY_FILES = (".npy", ".npz", ".pt", ".pth", "-ubyte", "-ubyte.gz")


def overrides_for_checkpoint(overrides: list[str], typed: dict[str, str | None]) -> list[str]:
    """Prepend the `data=` option that reads input for the model in `checkpoint=`."""
    stored = StoredRun(models_in(typed["checkpoint"])[0])
    is_plain = stored.run["is_plain_data"]
    # For a model trained on a user's Dataset, `data.root` and `data.test` may name array files, as
    # `input` does.
    names_arrays = any(is_array_file(typed.get(key) or "") for key in ("data.root", "data.test"))
    if "input" not in typed and (is_plain or not (stored.preprocessing or names_arrays)):
        # These keys belong to the run's stored data module, and no config file here has them.
        overrides = [re.sub(r"^\+*data\.", "++stored_data.", item) for item in overrides]
    return [f"data={stored.data_option}", *overrides]


def data_to_score(stored: StoredRun, cfg: DictConfig, trainer: Trainer) -> tuple[Data, str]:
    """Return the data that `task=eval` names, or else the run's own, and the split to score."""
    is_plain = _has_own_loaders(stored, cfg)
    named = [cfg.input] if is_plain else [cfg.input, cfg.data.get("test"), cfg.data.get("root")]
    if place := next((text for text in named if isinstance(text, str)), None):
        return read_input(stored, cfg, place, labelled=True), "test"
    has_step = is_overridden("test_step", trainer.lightning_module)
    may_test = not is_plain or (has_step and _has_dataloader(stored, cfg, "test"))
    # Many data modules create their validation split only in the `fit` stage.
    data = own_data(stored, cfg, trainer, "test" if may_test else "fit")
    if may_test and data.can_score("test"):
        return data, "test"
    if data.can_score("val"):
        log.warning(
            "There is no labelled test split, so the validation split is scored. That split chose "
            "this checkpoint, so its scores are optimistic."
        )
        return data, "val"
    raise UserError("The run has no labelled test or validation split. Name one with input=PATH.")


def data_to_predict(stored: StoredRun, cfg: DictConfig, trainer: Trainer) -> tuple[Data, str]:
    """Return the data that `task=predict` names, or else the run's own, and the split to use."""
    # Without `input`, the ids in a sample submission serve as the list of images.
    if place := cfg.input or ("image_size" in stored.preprocessing and cfg.task.get("like")):
        return read_input(stored, cfg, place, labelled=False), "test"
    if _has_own_loaders(stored, cfg):
        split = "predict" if _has_dataloader(stored, cfg, "predict") else "test"
        data = own_data(stored, cfg, trainer, split)
        if data.loaders_of(split):
            return data, split
        raise UserError(f"{data.summary.name} has no predict_dataloader. Give it one.")
    # A run with no recorded preprocessing was trained on a user's Dataset.
    if (
        not stored.preprocessing
        and "test" in (data := own_data(stored, cfg, trainer, "predict")).splits
    ):
        return data, "test"
    raise UserError("Say what to predict on, with input=PATH: a file, a folder or a table.")


def _has_own_loaders(stored: StoredRun, cfg: DictConfig) -> bool:
    """Return True if the run or the command has an ordinary LightningDataModule."""
    return stored.run["is_plain_data"] or build.is_plain_data(cfg)


def read_input(
    stored: StoredRun, cfg: DictConfig, place: str | None, labelled: bool = False
) -> DataModule:
    """Build a data module that reads `place` as its test split, preprocessed as in training.

    If `place` is None, the split is empty, and its field accepts samples given in Python.
    """
    if place and stored.run["is_plain_data"] and not place.endswith(_ARRAY_FILES):
        raise UserError(
            f"This model was trained with {stored.run['config']['data']['_target_']}, which reads "
            "its own files. In place of input=, set that data module's keys, as in data.KEY=PATH."
        )
    now = to_plain(cfg)
    made = class_made_by(build.target_of(cfg, "data"))
    reads_such_input = getattr(made, "data_option", None) == stored.data_option
    data = (
        now["data"] if reads_such_input and "inputs" in now["data"] else _option(stored.data_option)
    )
    typed, trained_with = build.typed_keys(cfg), stored.run["config"]["data"]
    for key in ("store_size", "store_format", "max_length"):
        if f"data.{key}" in typed and now["data"][key] != trained_with.get(key):
            raise fixed_by_training(f"data.{key}")
    fixed = dict.fromkeys(("root", "train", "val", "test", "cache_ram_gb", "max_length"))
    fixed |= {"cache": "none", "sampler": {"_target_": "stoker.loading.Sequential"}}
    fixed |= {key: stored.preprocessing.get(key) for key in ("image_size", "store_size")}
    fixed |= {"store_format": stored.preprocessing.get("store_format", "raw")}
    fixed |= dict.fromkeys(("group_column", "fold_column", "folds", "classes")) | {"fold": 0}
    # Labels that training ignored are not classes of this model.
    if data.get("ignore_labels") is None:
        fixed["ignore_labels"] = stored.run["config"]["data"].get("ignore_labels")
    if "augment" in data:
        crop = stored.node("data", "augment", "val")
        fixed["augment"] = {"_target_": "stoker.images.Augment", "train": crop, "val": crop}
    data = data | {key: value for key, value in fixed.items() if key in data}
    context = build.make_context(cfg, stored.seen("score"))
    context.new_input = NewInput(stored.trained(), place, labelled)
    return build.build_data(from_plain(now | {"data": data}), context, stored.inputs())


def own_data_config(stored: StoredRun, cfg: DictConfig) -> DictConfig:
    """Return the config with the run's stored `data` settings and this command's `data.*` keys."""
    now, typed = to_plain(cfg), build.typed_keys(cfg)
    if build.is_plain_data(cfg):
        # The command names a user's data module.
        data_config = now["data"]
    elif stored.run["is_plain_data"] or "stored_data" in now:
        changes, settings = now.get("stored_data", {}), dict(stored.run["config"]["data"])
        if _predicts_on_named_test(cfg) and not stored.run["is_plain_data"]:
            # The other splits are not needed, so their code and files need not be here either.
            settings |= {"train": None, "val": None, "classes": stored.classes or None}
        named = (node.get("_target_") for node in changes.values() if isinstance(node, dict))
        stored.allowed |= {*filter(None, named)}
        data_config = stored.vetted(_with_changes(settings, changes))
    else:
        data_config = stored.node("data")
        # A checkpoint is not trusted to say where to download from or where to write.
        data_config |= {key: None for key in ("url", "md5", "cache_dir") if key in data_config}
        takes = parameters_of(locate("data", data_config["_target_"]))[0]
        data_config |= {k: v for k, v in now["data"].items() if f"data.{k}" in typed and k in takes}
        for name, place in data_config.items():
            if f"data.{name}" in PLACE_KEYS and f"data.{name}" not in typed and is_url(place):
                _refuse_unknown_store(f"data.{name}", place, data_config.get("cache_dir"))
    if keys := hidden_keys({"data": data_config}):
        raise UserError(f"A checkpoint keeps no secret. Pass {some_of(keys)} again.")
    return from_plain(now | {"data": data_config, "seed": stored.run["config"]["seed"]})


def _predicts_on_named_test(cfg: DictConfig) -> bool:
    is_named = OmegaConf.select(cfg, "stored_data.test._target_") is not None
    return is_named and cfg.task._target_.endswith("run_predict")


def _with_changes(stored: dict[str, Any], changes: dict[str, Any]) -> Any:
    """Merge `changes` into `stored`. A Dataset with a new `_target_` keeps no old settings."""
    kept = {
        key: setting
        for key, setting in stored.items()
        if not isinstance(setting, dict)
        or not isinstance(changes.get(key), dict)
        or changes[key].get("_target_", setting.get("_target_")) == setting.get("_target_")
    }
    return OmegaConf.to_object(OmegaConf.merge(escaped(kept), escaped(changes)))


def _has_dataloader(stored: StoredRun, cfg: DictConfig, split: str) -> bool:
    """Return True if an ordinary LightningDataModule has a dataloader hook for the split.

    The answer decides which stage the data module is set up for.
    """
    made = class_made_by(build.target_of(own_data_config(stored, cfg), "data"))
    hook = f"{split}_dataloader"
    return made is None or getattr(made, hook, None) is not getattr(LightningDataModule, hook)


def own_data(stored: StoredRun, cfg: DictConfig, trainer: Trainer, stage: str) -> Data:
    """Build and set up the run's stored data, or the LightningDataModule that the command names."""
    try:
        config = own_data_config(stored, cfg)
        data = build.make_datamodule(config, stored.inputs(), trainer, stage, stored.seen("score"))
    except UserError as error:
        if _has_own_loaders(stored, cfg):
            raise
        raise UserError(
            f"{error}\nThat is the run's own data. Name other data with input=PATH."
        ) from error
    needs_labels = not _predicts_on_named_test(cfg) and (
        data.classes or isinstance(data, DataModule)
    )
    if needs_labels and data.classes != stored.classes:
        raise UserError(
            f"The run's data now has the classes {some_of(data.classes)}, and the model has "
            f"{some_of(stored.classes)}. Name the split to score with input=PATH."
        )
    return data


def _refuse_unknown_store(key: str, url: str, cache_dir: str | None) -> None:
    """Raise a `UserError` unless this machine already has a local copy of the data at `url`.

    A checkpoint may be untrusted, so it must not start a download from a new URL.
    """
    from stoker.readers.mirror import Mirror

    if not Mirror(key, url, cache_folder(cache_dir)).folder.exists():
        raise UserError(
            "A checkpoint alone does not start a download. To fetch its data, pass "
            f"{as_command([f'{key}={url}'])}."
        )


@cache
def _option(name: str) -> dict[str, Any]:
    return to_plain(compose([f"data={name}"]).data)
