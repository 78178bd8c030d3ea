"""Convert the configs, sweeps, checkpoints and loader states of earlier releases on loading.

No other module knows about earlier releases. `--help` imports this module, so torch is imported
only where it is needed.
"""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from xxhash import xxh3_64_intdigest

from stoker.core.errors import UserError
from stoker.core.hashing import DIGEST_PREFIX, Purpose, seed_for
from stoker.core.project import current_project
from stoker.samples.hold_out import Guesses, SplitHistory, is_among

if TYPE_CHECKING:
    from stoker.samples.samples import Samples

LOADER_STATE_VERSION = 3

# Configs.

# The config keys whose values are names to import.
NAMES_CODE = ("_target_", "collate_fn", "sampler", "batch_sampler", "worker_init_fn", "backend")
_CROPS = "stoker.images"
# Maps an old name under `stoker` to its current name. A module's entry applies to every name
# in that module that has no separate entry. `%` stands for the project's package.
MOVED = {
    "datamodules.arrays": "stoker.training",
    "datamodules.cifar": "%.data.images",
    "datamodules.custom": "stoker.training",
    "datamodules.images": "%.data.images",
    "datamodules.longtail": "%.data.longtail",
    "datamodules.text": "%.data.text",
    "datamodules.text_stream": "%.data.text",
    "examples.projectiles": "%.data.projectiles",
    "examples.regressor": "%.regressor",
    "models.cifar_resnet": "%.networks.images",
    "models.classifier": "%.module",
    "models.mlp": "%.networks.mlp",
    "models.optim": "%.optim",
    "models.pretrained": "%.networks.images",
    "models.pretrained.huggingface_inputs": "stoker.pretrained.huggingface_inputs",
    "models.pretrained.timm_inputs": "stoker.pretrained.timm_inputs",
    "models.pretrained.torchvision_inputs": "stoker.pretrained.torchvision_inputs",
    "models.text_scratch": "%.networks.text",
    "models.text_scratch.scratch_inputs": "stoker.text.scratch_inputs",
    "models.transformer": "%.networks.text",
    "models.transformer.transformer_inputs": "stoker.pretrained.transformer_inputs",
    "tasks.train": "%.train",
    "extras.dali.DaliEngine": "stoker.data.DaliEngine",
    "extras.hdf5.Reader": "stoker.readers.Hdf5Reader",
    "extras.lmdb.Reader": "stoker.readers.LmdbReader",
    "extras.webdataset.Reader": "stoker.readers.WebDatasetReader",
    "images.augment": "stoker.images",
    "images.crops": "stoker.images",
    "images.device": "stoker.images",
    "images.libraries": "stoker.images",
    "loading.balance": "stoker.loading",
    "loading.plan": "stoker.loading",
    "loading.settings": "stoker.loading",
    "pretrained.images": "stoker.pretrained",
    "pretrained.tokenizers": "stoker.pretrained",
    "tasks.bench.bench": "stoker.tasks.run_bench",
    "tasks.doctor.doctor": "stoker.tasks.run_doctor",
    "tasks.evaluate.evaluate": "stoker.tasks.run_eval",
    "tasks.export.export": "stoker.tasks.run_export",
    "tasks.lr_find.lr_find": "stoker.tasks.run_lr_find",
    "tasks.predict.predict": "stoker.tasks.run_predict",
    "tasks.tune.tune": "stoker.tasks.run_tune",
    "text.bpe": "stoker.text",
    "training.averaging": "stoker.training",
    "training.datamodule": "stoker.training",
    "training.early_stopping": "stoker.training",
    "training.finetune": "stoker.training",
    "training.probe": "stoker.training",
    "training.progressive": "stoker.training",
    "training.trackers.mlflow": "stoker.training.mlflow_logger",
    "training.trackers.wandb": "stoker.training.wandb_logger",
}


def current_name(target: str) -> str:
    """Return the current name of a class or function, which is `target` if it has not moved."""
    old = target.removeprefix("stoker.")
    module, _, name = old.rpartition(".")
    if old == target or (old not in MOVED and module not in MOVED):
        return target
    return (MOVED.get(old) or f"{MOVED[module]}.{name}").replace("%", current_project().package)


def package_of(config: dict[str, Any]) -> str | None:
    """Return the package of the project that a stored training config is from, if it is known."""
    found = re.fullmatch(r"(\w+)\.train\.train", str(config.get("task", {}).get("_target_")))
    return found[1] if found else None


def upgraded(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config with every class and function under its current name."""
    task = str(config.get("task", {}).get("_target_"))
    saved_by = task.partition(".")[0]
    renamed = {}
    # In the first release, the engine and the project were one package.
    if re.fullmatch(r"\w+\.tasks\.\w+\.\w+", task):
        renamed[saved_by] = "stoker"
    elif package_of(config):
        renamed[saved_by] = current_project().package

    def rename(name: str) -> str:
        package, dot, rest = name.partition(".")
        return current_name(renamed.get(package, package) + dot + rest)

    return _with_names(config, rename)


def _with_model_crops(node: Any) -> Any:
    """Convert a config of the first release to what the same command composes now.

    A sweep uses the result only to recognise its earlier jobs. The stored configs of those jobs
    keep their original crops.
    """
    if not isinstance(node, dict):
        return node
    node = {key: _with_model_crops(value) for key, value in node.items()}
    is_augment = node.get("_target_") == "stoker.images.Augment"
    # CIFAR's augmentation is the same in every release.
    if is_augment and node["train"]["_target_"] != f"{_CROPS}.PadCrop":
        node |= {key: _model_crop(node[key]) for key in ("train", "val")}
    return node


def _with_names(node: Any, rename: Callable[[str], str], key: str = "") -> Any:
    if isinstance(node, dict):
        return {name: _with_names(value, rename, name) for name, value in node.items()}
    if isinstance(node, list | tuple):
        return [_with_names(item, rename, key) for item in node]
    return rename(node) if key in NAMES_CODE and isinstance(node, str) else node


def _model_crop(crop: dict[str, Any]) -> dict[str, Any]:
    if crop["_target_"] != f"{_CROPS}.CenterCrop":
        return crop
    crop = crop | {"_target_": f"{_CROPS}.ModelCrop"}
    # In the first release, `augment=imagenet` set `share` to 0.875.
    if "share" in crop:
        crop |= {"share": None if crop["share"] == 0.875 else crop["share"], "default_share": 0.875}
    return crop


# Sweeps.

# Keys that some releases lacked, each with the value at which it changes nothing.
_ADDED: dict[str, Any] = dict.fromkeys(("tta", "loss", "like")) | {"metrics": {}, "scores": "best"}
_ADDED |= {"mixup": 0, "cutmix": 0, "erase": 0, "_target_": "stoker.training.Full"}
_ADDED |= {"fold": 0, "store_format": "raw", "on_error": "raise", "max_megapixels": 120}


def is_set(key: tuple[Any, ...], value: Any) -> bool:
    """Return False if leaving this key out means the same, so that a job's hash can ignore it."""
    is_data_key = len(key) == 2 and key[0] == "data"
    return value != _ADDED.get(key[-1], ...) and not (is_data_key and value in (None, "auto"))


def configs_of_job(job: dict[str, Any]) -> list[dict[str, Any]]:
    """Return each config that a stored job's command could compose in the current release."""
    config = upgraded(job["config"])
    return [config, _with_model_crops(config)] if job["format_version"] == 1 else [config]


# Checkpoints.


def upgraded_run(run: dict[str, Any]) -> dict[str, Any]:
    """Convert a checkpoint's `run` entry to the current keys and the current target names."""
    if run["format_version"] == 1:
        kind = run["preprocessing"].get("kind", "images" if run["preprocessing"] else "arrays")
        run = run | {
            "data_option": {"images": "image_list", "text": "text"}.get(kind, "arrays"),
            "is_plain_data": False,
            "network_path": "network",
            "network_suffices": True,
            "resume_requirements": run.get("course", {}),
        }
        if run["preprocessing"]:
            run["preprocessing"]["kind"] = kind
    # Before format 3, a fingerprint was a hash of paths and times, which says nothing of contents.
    if not str(run["resume_requirements"].get("data")).startswith(DIGEST_PREFIX):
        run["resume_requirements"].pop("data", None)
    if run["format_version"] < 4:
        run = run | {"preprocessing": run["preprocessing"] | _reading_before_format_4(run)}
    return run | {"config": upgraded(run["config"])}


def _reading_before_format_4(run: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that make files read as they did for checkpoints before format 4."""
    known, settings = run["preprocessing"], dict[str, Any]()
    if known.get("kind") == "images":
        settings |= {"obeys_tiff_tags": False, "grid": "stored"}
    if "palette" in known:
        settings["palette"] = known["palette"] or "numbers"
    if "tag_column" in known:
        settings["word_column"] = "first"
    if run["data_option"] == "recipe_language":
        settings["is_raw_corpus"] = True
    return settings


def stored_history(checkpoint: dict[str, Any]) -> SplitHistory:
    """Return what a checkpoint of any format knows about the samples of its run."""
    stored = dict(checkpoint.get("samples", {"is_first_release": True}))
    if checkpoint["run"]["format_version"] < 3:
        stored["began_with"] = 1 if stored.pop("is_first_release", False) else 2
        stored["keys_are_places"] = stored.get("trained") is not None
    stored |= {k: v.numpy().view("uint64") for k, v in stored.items() if hasattr(v, "numpy")}
    began_with = stored.get("began_with", 3)
    guesses = Guesses(*[began_with > 1] * 3, *[began_with > 2] * 2)
    return _EarlierHistory(**stored, guesses=guesses)


@dataclass(frozen=True)
class _EarlierHistory(SplitHistory):
    """The history of a run that may have begun with a checkpoint of format 1 or 2."""

    began_with: int = 3
    # Format 2 identified an image by its path relative to `folder`, and an array's sample by its
    # index.
    keys_are_places: bool = False
    folder: str = ""

    def matched_to(self, splits: Mapping[str, "Samples"]) -> Self:
        history = replace(self, began_with=3) if self.is_new_run else self
        if not self.keys_are_places:
            return history
        places, folder = _places_of(splits, self.folder)
        if not self.is_new_run:
            for split, keys in places.items():
                splits[split].origin.keys = keys
            return replace(history, keys_are_places=bool(places), folder=folder)
        # A new run that starts from such a checkpoint uses the current ids throughout.
        inherited = self.inherited
        for split, keys in places.items():
            if inherited is not None:
                inherited = np.append(
                    inherited, splits[split].origin.ids[is_among(keys, inherited)]
                )
        return replace(history, inherited=inherited, keys_are_places=False, folder="")

    def has_lost_track(self, training_ids: np.ndarray | None) -> bool:
        if training_ids is None or self.trained is None or not self.keys_are_places:
            return False
        return bool(is_among(training_ids, self.trained).mean() < 0.5)


def _places_of(splits: Mapping[str, "Samples"], trained_in: str) -> tuple[dict[str, Any], str]:
    """Return each split's ids in format 2, and the folder that image paths are relative to."""
    from stoker.images.sources import Files, common_folder

    fields: dict[str, Any] = {split: each.inputs for split, each in splits.items() if len(each)}
    if not all(hasattr(field, "pixels") for field in fields.values()) or not fields:
        arrays = {s: field.array.values for s, field in fields.items() if hasattr(field, "array")}
        return {split: _places_of_rows(values) for split, values in arrays.items()}, ""
    real = cache(os.path.realpath)

    def names_of(field: Any) -> list[str]:
        names = [*map(field.name, field.source_rows(np.arange(len(field))))]
        if not isinstance(field.pixels.source, Files):
            return names
        return [
            real(name) if os.path.islink(name) else os.path.join(real(folder), file_name)
            for name in names
            for folder, file_name in [os.path.split(name)]
        ]

    def key(field: Any, path: str) -> int:
        if not isinstance(field.pixels.source, Files):
            return xxh3_64_intdigest(os.fsencode(path.removeprefix(start)))
        folder, name = os.path.split(path)
        inside = os.fsencode((folder + os.sep).removeprefix(start + os.sep)).replace(b"\\", b"/")
        size = os.path.getsize(path) if os.path.exists(path) else 0
        return xxh3_64_intdigest(os.fsencode(name), size) >> 1 ^ xxh3_64_intdigest(inside)

    names, start = {split: names_of(field) for split, field in fields.items()}, trained_in
    if "train" in fields:
        source = fields["train"].pixels.source
        ends = (
            names["train"] if isinstance(source, Files) else map(source.name, (0, len(source) - 1))
        )
        start = common_folder([*{*map(os.path.dirname, ends)}])
    elif trained_in and not os.path.exists(trained_in):
        # The training data has moved. The new input may be inside it, under a folder of the same
        # name.
        name = f"{os.sep}{os.path.basename(trained_in)}{os.sep}"
        above, found, _ = os.path.realpath(next(iter(names.values()))[0]).rpartition(name)
        start = above + found[:-1] if found else trained_in
    keys = {s: np.array([key(fields[s], path) for path in names[s]], np.uint64) for s in fields}
    return keys, start


def _places_of_rows(values: np.ndarray) -> np.ndarray:
    spread = values[:: max(1, len(values) // 64)].tobytes()
    return np.arange(len(values), dtype=np.uint64) + (xxh3_64_intdigest(spread, len(values)) >> 1)


# Loader states.


def upgraded_loader_state(state: dict[str, Any], loader: Any) -> dict[str, Any]:
    """Convert a loader's state of any format to the current format."""
    version = state.get("format_version")
    if version not in range(1, LOADER_STATE_VERSION + 1):
        raise UserError("This state was not saved by a Stoker loader, or is from a newer version.")
    state = {"generators": None, "listed": None, "sampler_epoch": None} | state
    if version == 2 and state["step"]:
        from torch.utils.data import IterableDataset

        is_stream = isinstance(loader.dataset, IterableDataset)
        state["listed"] = None if is_stream else _batches_of_format_2(state, loader)
        # In format 2, `epoch` counted passes over the loader, and `sampler_epoch` was the Trainer's
        # epoch.
        state["epoch"] = (
            state["epoch"] if state["sampler_epoch"] is None else state["sampler_epoch"]
        )
    return state


def _batches_of_format_2(state: dict[str, Any], loader: Any) -> list[Any]:
    """Recreate the indices of each batch in the state's epoch, as format 2 sampled them."""
    import torch
    from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler

    from stoker.loading.plan import bucketed, pool_steps
    from stoker.loading.samplers import Shuffled, global_generators_at
    from stoker.loading.worker import seeded_globals

    sampler, batches = loader.sampler, loader.batch_sampler or loader.sampler
    if isinstance(sampler, Shuffled):
        batches = RandomSampler(loader.dataset, generator=loader.generator)
    elif type(sampler) is DistributedSampler and loader.is_sharded_by_lightning:
        shard = sampler.dataset, sampler.num_replicas, sampler.rank, sampler.shuffle
        batches = sampler = DistributedSampler(*shard, int(os.getenv("PL_GLOBAL_SEED", 0)))
    if loader.batch_size and batches is not loader.batch_sampler:
        batches = BatchSampler(batches, loader.batch_size, loader.drop_last)
    for part in (sampler, batches, getattr(batches, "sampler", None)):
        if state["sampler_epoch"] is not None and hasattr(part, "set_epoch"):
            part.set_epoch(state["sampler_epoch"])  # type: ignore[union-attr]

    if loader.generator and state["generators"]["generator"] is not None:
        loader.generator.set_state(state["generators"]["generator"].cpu())
    if state["seed"] is None:
        with global_generators_at(state["generators"]):
            if not (loader.persistent_workers and state["epoch"]):
                torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
            listed = list(batches)
    else:
        seeds = seed_for(Purpose.ORDER, state["seed"], state["epoch"])
        with seeded_globals(int(seeds.generate_state(1)[0])):
            listed = list(batches)
    if (lengths := getattr(sampler, "lengths", None)) is None or not isinstance(sampler, Shuffled):
        return listed

    size, rng = len(listed[0]), np.random.default_rng(listed[0])
    whole = [rows for rows in listed if len(rows) == size]
    pool = pool_steps(len(whole))
    pools = (np.concatenate(whole[start : start + pool]) for start in range(0, len(whole), pool))
    ordered = (
        rows[bucketed(lengths[rows], size, rng)].reshape(-1, size).tolist() for rows in pools
    )
    return [*chain.from_iterable(ordered), *listed[len(whole) :]]
