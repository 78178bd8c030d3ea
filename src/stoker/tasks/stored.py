"""Open a checkpoint, whoever made it, and rebuild its network without running anything it names."""

import pickle
import re
import zipfile
import zlib
from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig
from torch import nn

from stoker.config.compose import CONF
from stoker.config.plain import from_plain
from stoker.errors import UserError
from stoker.models.weights import load_weights
from stoker.paths import data_path
from stoker.tasks.parts import build
from stoker.training.saving import FORMAT_VERSION

_PACKAGE = __name__.partition(".")[0]
_NAMES_CODE = ("_target_", "collate_fn", "sampler", "batch_sampler", "worker_init_fn", "backend")
_IN_YAML = re.compile(rf"""(?:{"|".join(_NAMES_CODE)}): *["']?([\w.]+)""")
_TRANSFORM = re.compile(r"(albumentations|torchvision\.transforms(\.v2)?)\.[A-Z]\w*")
# Stored text is never interpolated, so a path may hold `${`. No honest one calls a resolver.
_CALLS_RESOLVER = re.compile(r"\$\{[\w.]+:")
_BROKEN = (
    pickle.UnpicklingError,
    RuntimeError,
    EOFError,
    OSError,
    LookupError,
    ValueError,
    zlib.error,
)


class StoredRun:
    def __init__(self, place: str | Path, allowed: Iterable[str] = ()) -> None:
        """`place` is a checkpoint, or a run folder, whose best is taken."""
        self.path, self.allowed = _checkpoint_in(data_path("checkpoint", str(place))), set(allowed)
        try:
            with zipfile.ZipFile(self.path) as archive:
                if archive.testzip():  # torch.load looks at no checksum.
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
        self.classes: list[str] = self.run["classes"]
        self.preprocessing: dict[str, Any] = self.run["preprocessing"]
        self.kind = self.preprocessing.get("kind", "images" if self.preprocessing else "custom")
        self._tokenizer, self._in_conf = None, _targets_in_conf()

    @property
    def data_option(self) -> str:
        """The `data=` that has the keys for reading this model's kind of input."""
        return {"text": "text", "images": "image_list"}.get(self.kind, "arrays")

    def node(self, *keys: str) -> Any:
        """A part of the stored config, once all the code that it names is known here."""
        node = self.run["config"]
        for key in keys:
            node = node[key]
        return self._vetted(node, self.allowed | self._in_conf)

    @property
    def reader(self) -> Any:
        """The module of `tasks/inputs` for this model's kind of data."""
        name = f"{__package__}.inputs.{self.kind if self.kind in ('images', 'text') else 'arrays'}"
        if not find_spec(name):
            raise UserError(f"{self.path} is for {self.kind}, which this project has dropped.")
        return import_module(name)

    def tokenizer(self) -> Any:
        if self._tokenizer is None:
            self._tokenizer = self.reader.tokenizer(self)
        return self._tokenizer

    def inputs(self) -> Any:
        """What the network expects, in place of the `inputs` of a config."""
        return self.reader.expected(self)

    def facts(self) -> dict[str, Any]:
        facts = {"num_classes": len(self.classes)} if self.classes else {}
        facts |= self.run.get("model_facts", {})
        return facts | ({"tokenizer": self.tokenizer()} if self.kind == "text" else {})

    def empty_network(self, model: dict[str, Any], facts: dict[str, Any]) -> nn.Module:
        """The network of these settings, with nothing downloaded for it."""
        model = model | ({"pretrained": False} if "pretrained" in model else {})
        offered = facts | {"definition": self.run.get("definition")}
        return build(from_plain({"model": model}), "model", offered)

    def network(self) -> nn.Module:
        network = self.empty_network(self.node("model"), self.facts())
        load_weights(network, self.weights("network."), new_head=False)
        return network

    def weights(self, prefix: str = "") -> dict[str, torch.Tensor]:
        """torch.compile puts `_orig_mod` into the names of the weights."""
        named = {k.replace("_orig_mod.", ""): v for k, v in self.checkpoint["state_dict"].items()}
        return {
            name.removeprefix(prefix): v for name, v in named.items() if name.startswith(prefix)
        }

    def _vetted(self, node: Any, known: set[str], key: str = "") -> Any:
        if isinstance(node, dict):
            return {name: self._vetted(value, known, name) for name, value in node.items()}
        if isinstance(node, list | tuple):
            return [self._vetted(item, known, key) for item in node]
        if isinstance(node, str) and _CALLS_RESOLVER.search(node):
            raise UserError(
                f"{self.path} has an interpolation in its setting {key}, so it is not used."
            )
        if key not in _NAMES_CODE or not isinstance(node, str):
            return node
        package, dot, rest = node.partition(".")
        saved_by = self.run["config"]["task"]["_target_"].partition(".")[0]  # It may be renamed.
        target = f"{_PACKAGE}{dot}{rest}" if package == saved_by else node
        if target not in known and not _TRANSFORM.fullmatch(target):
            raise UserError(
                f"{self.path} asks to call {target!r}, which no config file of this project names. "
                f"If that is code that you know and trust, pass allow_targets=[{target}]."
            )
        return target


def named_checkpoint(cfg: DictConfig) -> StoredRun:
    if not cfg.checkpoint:
        raise UserError(
            "Say which model to use, with checkpoint=PATH: a run folder or a .ckpt file."
        )
    return StoredRun(cfg.checkpoint, cfg.allow_targets)


def _checkpoint_in(place: Path) -> Path:
    if not place.is_dir():
        return place
    for name in ("best.ckpt", "last.ckpt"):
        for path in (place / "checkpoints" / name, place / name):
            if path.exists():
                return path
    raise UserError(f"{place} holds no checkpoint. Name a run folder, or a .ckpt file.")


def _targets_in_conf() -> set[str]:
    files = [path for folder in (CONF, Path("conf")) for path in folder.rglob("*.yaml")]
    texts = (path.read_text("utf-8", "replace") for path in files if path.parent.name != "task")
    return {name for text in texts for name in _IN_YAML.findall(re.sub(r"#.*", "", text))}
