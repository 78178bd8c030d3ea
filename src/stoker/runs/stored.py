"""Open a checkpoint, and rebuild its network without running any code that it names."""

import pickle
import re
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch import LightningModule
from omegaconf import DictConfig
from torch import nn

from stoker.core.console import log
from stoker.core.errors import UserError, some_of
from stoker.core.hub import first_line
from stoker.core.patches import COMPILED_PREFIX
from stoker.core.paths import data_path
from stoker.core.project import PROJECT_VARIABLE, conf_folders, current_project, prefer_project
from stoker.images.crops import sides_of
from stoker.images.device import ModelInputs
from stoker.images.pixels import usual_store_size
from stoker.runs.build import build_module, build_network, typed_keys, wanted_by
from stoker.runs.config.overrides import from_plain, to_plain
from stoker.runs.config.search_path import all_options
from stoker.runs.folder import checkpoint_in, finished_jobs
from stoker.runs.starter.parts import hint_for_option
from stoker.samples.hold_out import Guesses, SplitHistory
from stoker.samples.info import ModelSpec
from stoker.training.adapters import add_mirrored_view
from stoker.training.checkpoints import FORMAT_VERSION
from stoker.training.finetune import last_layer
from stoker.training.lora import check_base, has_adapters, merged
from stoker.upgrade import NAMES_CODE, current_name, package_of, stored_history, upgraded_run

# A value is one name, or an interpolation such as `${if_hub:${model.name},first.Name,second.Name}`.
_IN_YAML = re.compile(rf"""(?:{"|".join(NAMES_CODE)}): *["']?(?:\$\S*?}},)?([\w.,]+)""")
# Transforms, losses and metrics have no side effects, so a checkpoint may always name them.
_HARMLESS = re.compile(
    r"(albumentations|torchvision\.transforms(\.v2)?|torchmetrics(\.classification|\.regression)?)"
    r"\.[A-Z]\w*|torch\.nn\.\w+Loss"
)
# Stored text is never interpolated, so a path may contain `${`. But no legitimate value calls a
# resolver.
_CALLS_RESOLVER = re.compile(r"\$\{[\w.]+:")
# Matches the module settings that only training needs, such as `optimizer` and `scheduler`.
_FOR_TRAINING = re.compile("opt|sched")
# The settings of a transform that are numbers of pixels.
_SIZES = (
    "image_size",
    "size",
    "max_size",
    "max_size_hw",
    "height",
    "width",
    "min_height",
    "min_width",
)
_BROKEN = (
    pickle.UnpicklingError,
    RuntimeError,
    EOFError,
    OSError,
    LookupError,
    ValueError,
    zlib.error,
)


def load_weights(network: nn.Module, weights: dict[str, torch.Tensor], new_head: bool) -> None:
    """Load weights into a network, and raise a `UserError` if their names or shapes differ.

    With `new_head`, the last layer that has weights keeps its current weights.
    """
    current = network.state_dict()
    network_names = {name.replace(COMPILED_PREFIX, ""): name for name in current}
    weights = {network_names.get(name, name): tensor for name, tensor in weights.items()}
    if new_head:
        layer = last_layer(network)
        head = [name for name in current if name.rpartition(".")[0] == layer]
        weights = weights | {name: current[name] for name in head}
    odd = current.keys() ^ weights.keys()
    for name in current.keys() & weights.keys():
        has_shape = isinstance(current[name], torch.Tensor) and not nn.parameter.is_lazy(
            current[name]
        )
        if has_shape and current[name].shape != weights[name].shape:
            odd.add(name)
    if odd:
        fix = "Leave out the model settings, so that the checkpoint's settings are used."
        if any(hasattr(part, "save_pretrained") for part in network.modules()):
            fix += (
                " transformers 4 and 5 name some weights differently, so also use the major version"
                " that is in the run's provenance.json."
            )
        raise UserError(
            f"The checkpoint's weights do not fit this network, at {some_of(sorted(odd), 5)}. {fix}"
        )
    network.load_state_dict(weights)


class NotAllowed(UserError):
    """The error for a checkpoint that names code which is in no config file or `allow_targets`."""


class StoredRun:
    """A checkpoint, and the parts of its run that can be rebuilt from it."""

    def __init__(self, place: str | Path, allowed: Iterable[str] = ()) -> None:
        """Open `place`, which is a checkpoint file or a run folder with a best checkpoint."""
        self.path, self.allowed = checkpoint_in(data_path("checkpoint", str(place))), set(allowed)
        try:
            with zipfile.ZipFile(self.path) as archive:
                # torch.load does not verify checksums.
                if archive.testzip():
                    raise zipfile.BadZipFile("a checksum is wrong")
            self.checkpoint = torch.load(self.path, "cpu", weights_only=True)
        except (zipfile.BadZipFile, *_BROKEN) as error:
            raise UserError(
                f"{self.path} cannot be opened: it is cut off or damaged, is no checkpoint, or "
                "holds pickled objects, which could run code. Copy it again from its run folder."
            ) from error
        self.run: Any = self.checkpoint.get("run") if isinstance(self.checkpoint, dict) else None
        if not isinstance(self.run, dict):
            raise UserError(f"{self.path} was not saved by this project. Name one of its runs.")
        if self.run["format_version"] > FORMAT_VERSION:
            raise UserError(f"{self.path} was saved by a newer version. Upgrade to open it.")
        _find_project(package_of(self.run["config"]))
        self.run = upgraded_run(self.run)
        self.classes: list[str] = self.run["classes"]
        self.preprocessing: dict[str, Any] = self.run["preprocessing"]
        # The network's attribute path in the module, or None if the module built the network.
        self.network_path: str | None = self.run["network_path"]
        self.tta: str | None = self.run["config"].get("tta")
        # The adapters' settings, if the run had `finetune=lora`.
        self._lora: dict[str, Any] | None = self.checkpoint.get("lora")
        self._tokenizer: Any = None
        self._in_conf = _targets_in_conf()

    @property
    def data_option(self) -> str:
        """The `data=` option that reads this model's kind of input."""
        option = self.run["data_option"]
        if option not in [path.stem for path in all_options().get("data", ())]:
            raise UserError(
                f"{self.path} needs data={option}, which this project does not have."
                + (hint_for_option("data", option) or " Use the project that trained the model.")
            )
        return option

    @property
    def is_mid_epoch(self) -> bool:
        """True if the checkpoint was saved in the middle of an epoch."""
        epochs = self.checkpoint["loops"]["fit_loop"]["epoch_progress"]["current"]
        return epochs["processed"] < epochs["started"]

    @property
    def has_loader_state(self) -> bool:
        """True if Lightning stored the position of the training loaders."""
        return "combined_loader" in self.checkpoint["loops"]["fit_loop"]["state_dict"]

    def node(self, *keys: str) -> Any:
        """Return a part of the stored config, after checking that all code it names is allowed."""
        node = self.run["config"]
        for key in keys:
            node = node[key]
        return self.vetted(node)

    def tokenizer(self) -> Any:
        """Return the tokenizer of a text model, or None for any other model."""
        if self._tokenizer is None and "tokenizer" in self.preprocessing and self.data_option:
            from stoker.text.pretrained import stored_tokenizer

            self._tokenizer = stored_tokenizer(self.preprocessing["tokenizer"])
        return self._tokenizer

    def inputs(self) -> Any:
        """Return the input settings that the network expects, to replace the config's `inputs`."""
        tokenizer = self.tokenizer()
        return tokenizer.as_inputs() if tokenizer else ModelInputs.among(self.preprocessing)

    def facts(self) -> dict[str, Any]:
        """Return the facts about the data, such as `num_classes`, that the model was built with."""
        facts = {"num_classes": len(self.classes)} if self.classes else {}
        facts |= self.run.get("model_facts", {})
        return facts | ({"tokenizer": self.tokenizer()} if self.tokenizer() else {})

    def trained(self) -> ModelSpec:
        """Return what a data module needs to read new input as the training data was read."""
        return ModelSpec(self.classes, self.preprocessing, self.facts())

    def thresholds(self) -> np.ndarray:
        """Return the decision threshold of each label, for multi-label classification."""
        stored = self.checkpoint.get("class_scores", {}).get("threshold")
        return np.full(len(self.classes), 0.5, np.float32) if stored is None else stored.numpy()

    def follow(self, cfg: DictConfig) -> "StoredRun":
        """Apply the command's `allow_targets`, `tta` and `data.image_size`, and return `self`.

        Raises a `UserError` if the command changes preprocessing that training has fixed.
        """
        self.allowed |= set(cfg.allow_targets)
        if cfg.get("tta") or "tta" in typed_keys(cfg):
            self.tta = cfg.tta
        typed, trained_with = typed_keys(cfg), self.run["config"]["data"]
        if self._lora and "model.name" in typed:
            # The base model of the adapters may have moved.
            self.run["config"]["model"]["name"], self._tokenizer = cfg.model.name, None
            self.preprocessing.get("tokenizer", {}).update(name=cfg.model.name)
        for key in ("channels", "pixel_range"):
            if f"data.{key}" in typed and to_plain(cfg.data)[key] != trained_with.get(key):
                raise fixed_by_training(f"data.{key}")
        for key in typed:
            if key.startswith("augment.val."):
                raise fixed_by_training(key)
        size = to_plain(cfg.data).get("image_size") if "data.image_size" in typed else None
        if size and size != self.preprocessing.get("image_size", size):
            self._resize(size)
        return self

    def _resize(self, size: int | list[int]) -> None:
        """Change the image size, and check that the network accepts the new size."""
        trained_at, config = self.preprocessing["image_size"], self.run["config"]
        config["data"] = _with_sizes(config["data"], trained_at, size)
        config["model"] = _with_sizes(config["model"], trained_at, size, ("image_size",))
        self.preprocessing["image_size"] = size
        if config["data"].get("store_size", "auto") == "auto":
            self.preprocessing["store_size"] = usual_store_size(size)
        if self.network_path is None:
            return
        facts = self.facts()
        images = torch.zeros(1, facts.get("in_channels", 3), *sides_of(size))
        features = [torch.zeros(1, facts["num_features"])] if "num_features" in facts else []
        try:
            network = self.empty_network(self.node("model"), facts).eval()
            network.load_state_dict(self.weights(f"{self.network_path}."), strict=False)
            with torch.no_grad():
                network(images, *features)
        except (RuntimeError, AssertionError, ValueError) as error:
            raise UserError(
                f"This network was trained on images of {trained_at} pixels, and cannot take "
                f"data.image_size={size}: {first_line(error)} Leave that key out."
            ) from error

    def seen(self, purpose: Literal["start", "resume", "score"]) -> SplitHistory:
        """Return the samples that the run trained on and held out, as far as it recorded them."""
        seen = replace(stored_history(self.checkpoint), purpose=purpose)
        if purpose != "start":
            return replace(seen, preprocessing=self.preprocessing)
        if seen.trained is None:
            return SplitHistory(seed=self.run["config"]["seed"] if seen.seed is None else seen.seed)
        unknown: dict[str, Any] = dict.fromkeys(("trained", "held", "reserved", "seed"))
        return replace(seen, **unknown, inherited=seen.trained, held_by="", guesses=Guesses())

    def empty_network(self, model: dict[str, Any], facts: dict[str, Any]) -> nn.Module:
        """Build the network that `model` describes, without downloading pretrained weights.

        The exception is a LoRA checkpoint, which needs the pretrained weights that it omits.
        """
        if self._lora and self._lora["omitted"]:
            network = build_network(from_plain({"model": model}), facts)
            check_base(network, self._lora, model.get("name", "the model"))
            return network
        model = model | ({"pretrained": False} if "pretrained" in model else {})
        offered = facts | {"definition": self.run.get("definition")}
        return build_network(from_plain({"model": model}), offered)

    def network(self) -> nn.Module:
        """Build the stored network, without loading its weights."""
        network = self.empty_network(self.node("model"), self.facts())
        if self.tta:
            add_mirrored_view(network, self.facts())
        return network

    def module(self) -> LightningModule:
        """Build the stored module, without loading its weights.

        The module is not for training, so no optimiser is imported.
        """
        settings = dict(self.run["config"]["module"])
        for key, value in settings.items():
            if _FOR_TRAINING.search(key) and isinstance(value, dict) and value.get("_partial_"):
                settings[key] = None
        cfg = from_plain({"module": self.vetted(settings)})
        network = self.network() if "network" in wanted_by(cfg, "module") else None
        if self.tta and network is None:
            add_mirrored_view(None, {})
        return build_module(cfg, self.facts() | {"network": network, "optim": None})

    def restore(self, module: LightningModule) -> None:
        """Load the module's weights, and any other state that it saved in the checkpoint."""
        module.on_load_checkpoint(self.checkpoint)
        weights = self.checkpoint["state_dict"] if has_adapters(module) else self.weights()
        load_weights(module, weights, new_head=False)

    def weights(self, prefix: str = "") -> dict[str, torch.Tensor]:
        """Return the weights under `prefix`, with it and `torch.compile`'s prefix removed.

        LoRA adapters are merged into the weights of their base model.
        """
        named = {
            k.replace(COMPILED_PREFIX, ""): v for k, v in self.checkpoint["state_dict"].items()
        }
        if self._lora:
            top = f"{self.network_path}."
            own = {k.removeprefix(top): named.pop(k) for k in [*named] if k.startswith(top)}
            base = self.empty_network(self.node("model"), self.facts())
            named |= {top + k: v for k, v in merged(base, own, self._lora).items()}
        return {k.removeprefix(prefix): v for k, v in named.items() if k.startswith(prefix)}

    def vetted(self, node: Any, key: str = "") -> Any:
        """Return a part of a config, or raise `NotAllowed` if it names code that is not allowed."""
        if isinstance(node, dict):
            return {name: self.vetted(value, name) for name, value in node.items()}
        if isinstance(node, list | tuple):
            return [self.vetted(item, key) for item in node]
        if isinstance(node, str) and _CALLS_RESOLVER.search(node):
            raise UserError(
                f"{self.path} has an interpolation in its setting {key}, so it is not used."
            )
        if key not in NAMES_CODE or not isinstance(node, str) or _HARMLESS.fullmatch(node):
            return node
        if node not in self.allowed | self._in_conf:
            raise NotAllowed(
                f"{self.path} asks to call {node!r}, which no config file of this project names. "
                f"If that is code that you know and trust, pass allow_targets=[{node}]."
            )
        return node


def fixed_by_training(key: str) -> UserError:
    """Return the error for an override that a trained model would otherwise ignore."""
    return UserError(
        f"A trained model reads its input as it did in training, so {key} cannot change. "
        "Leave that key out."
    )


def _with_sizes(node: Any, old: Any, new: Any, keys: Sequence[str] = _SIZES, key: str = "") -> Any:
    if isinstance(node, dict):
        return {name: _with_sizes(value, old, new, keys, name) for name, value in node.items()}
    if key not in keys or not np.issubdtype(np.asarray(node).dtype, np.integer):
        return (
            [_with_sizes(item, old, new, keys) for item in node] if isinstance(node, list) else node
        )
    # A resize that comes before a crop keeps its proportion to the crop.
    scales = np.divide(sides_of(new), sides_of(old))
    height, width = (np.array(sides_of(node)) * scales).round().astype(int).tolist()
    if key.endswith(("height", "width", "max_size")):
        return {"height": height, "width": width}.get(key.removeprefix("min_"), max(height, width))
    return height if height == width and isinstance(node, int) else [height, width]


def storable_samples(seen: SplitHistory) -> dict[str, Any]:
    """Convert a split history to the format that `StoredRun.seen` reads.

    Arrays become tensors, because a checkpoint may not contain NumPy arrays.
    """
    return {
        name: torch.from_numpy(value.view("int64")) if isinstance(value, np.ndarray) else value
        for name, value in seen.for_checkpoint().items()
    }


def named_checkpoint(cfg: DictConfig) -> StoredRun:
    """Open the checkpoint that `checkpoint=` names, and apply the command's settings to it."""
    return StoredRun(_named(cfg.checkpoint)).follow(cfg)


def models_in(checkpoint: str | None) -> list[Path]:
    """Return a sweep's finished runs, or a list of the one run or file that `checkpoint` names."""
    place = data_path("checkpoint", _named(checkpoint))
    return [job for job in finished_jobs(place) if (job / "checkpoints").is_dir()] or [place]


def _named(checkpoint: str | None) -> str:
    if not checkpoint:
        raise UserError(
            "Say which model to use, with checkpoint=PATH: a run folder or a .ckpt file."
        )
    return checkpoint


def _find_project(package: str | None) -> None:
    """Make the project with this package importable, and warn if no project is found."""
    prefer_project(package or "")
    project = current_project()
    project.make_importable()
    if project.is_fallback and package not in (None, project.package):
        _warn_once_of_missing(package)


@cache
def _warn_once_of_missing(package: str) -> None:
    log.warning(
        f"This model was trained in the project {package}, which was not found. Stoker's example "
        "code is used instead, without any changes that the project made to it. To use the "
        f"project, install it, run from its folder, or set {PROJECT_VARIABLE} to its folder."
    )


def _targets_in_conf() -> set[str]:
    files = [path for folder in conf_folders() for path in folder.rglob("*.yaml")]
    texts = (path.read_text("utf-8", "replace") for path in files if path.parent.name != "task")
    values = (value for text in texts for value in _IN_YAML.findall(re.sub(r"#.*", "", text)))
    return {current_name(name) for value in values for name in value.split(",")}
