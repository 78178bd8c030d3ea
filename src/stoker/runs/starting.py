"""Start a module from a checkpoint's network and weights."""

from lightning.pytorch import LightningModule
from omegaconf import DictConfig
from torch import nn

from stoker.config.plain import to_plain
from stoker.console import log, say
from stoker.errors import UserError
from stoker.runs import parts
from stoker.runs.stored import StoredRun
from stoker.runs.weights import load_weights
from stoker.samples.splitter import is_among
from stoker.training.plain_data import Data


def network_for(cfg: DictConfig, data: Data, source: StoredRun | None) -> nn.Module | None:
    """That of `model`. Nothing is downloaded for one whose weights are to come from `source`."""
    if source and "network" in parts.wanted_by(cfg, "module"):
        return source.empty_network(to_plain(cfg.model), data.splits.model_facts())
    return parts.make_network(cfg, data)


def count_inherited(data: Data) -> int:
    """How many test samples the starting checkpoint was trained on. None of those validates."""
    seen, keys = data.context.seen, data.splits.ids("test")
    if seen.seed is not None and seen.is_new_run and data.can_score("val"):
        log.warning(
            f"The checkpoint does not list its samples, so its seed, {seen.seed}, draws any "
            "hold-out. With other data or another split, it may have been trained on some of it."
        )
    if seen.inherited is None or keys is None:
        return 0
    if count := int(is_among(keys, seen.inherited).sum()):
        log.warning(
            f"The starting checkpoint was trained on {count:,} of the {len(keys):,} test samples, "
            "so the test scores flatter it."
        )
    return count


def start_from(
    source: StoredRun, module: LightningModule, network: nn.Module | None, data: Data
) -> None:
    """Load the weights, with a new last layer if the data has other targets."""
    before, now = source.trained(), data.splits.as_trained(data.classes)
    for name, usual in {"num_features": 0, "in_channels": 3}.items():
        if (had := before.facts.get(name, usual)) != (has := now.facts.get(name, usual)):
            raise UserError(
                f"{source.path} was trained with {name}={had}, and this data has {has}. Match its "
                "data.channels and data.feature_columns, or leave out checkpoint=."
            )
    new_head = (before.kind, len(before.names), before.classes) != (
        now.kind,
        len(now.names),
        now.classes,
    )
    if network is not None and source.network_path is not None:
        load_weights(network, source.weights(f"{source.network_path}."), new_head)
    else:
        load_weights(module, source.weights(), new_head)
    head = f", with a new head for these {now.kind}" if new_head else ""
    say("weights", f"from {source.path}{head}")
