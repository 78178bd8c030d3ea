"""Loaders that have a run's order and settings: `stoker.loader`, and the base of the other two."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from stoker.annotations import check_value, parameters_of
from stoker.console import log
from stoker.data.context import Context
from stoker.data.dataset import as_sampler, as_samples, may_bucket
from stoker.data.loader import DataLoader, Device
from stoker.data.loaders import Loaders
from stoker.data.planned import Planned
from stoker.data.splits import Splits
from stoker.data.summary import check
from stoker.data.workers import is_safe_in_workers, without_automatic_settings
from stoker.errors import UserError, did_you_mean
from stoker.fields.samples import Samples
from stoker.loading.host import detect_host
from stoker.loading.plan import Sequential, Shuffle
from stoker.loading.presets import preset_named
from stoker.loading.settings import LoaderRequest


def loader(
    dataset: Any,
    batch_size: int = LoaderRequest.batch_size,
    *,
    shuffle: bool = False,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    device: Device = None,
    **settings: Any,
) -> DataLoader:
    """A `DataLoader` that gives a map-style Dataset's batches as a run would.

    Each loop gives the next epoch. Once `torch.distributed` is initialised, it gives this rank's
    share of every step. Other keywords are `sampler`, `batch_sampler`, `classes`, `seed`, `preset`
    and the `loader.*` keys.

    With no `shuffle`, sampler or `drop_last` it is a loader for evaluation: every epoch is the
    same, and each sample comes once over all ranks, whose numbers of batches may differ.
    """
    known = dict.fromkeys(("sampler", "batch_sampler", "classes"), Any)
    context, options = settings_of({"batch_size": batch_size, **settings}, known, device)
    sampler, batch_sampler = options.get("sampler"), options.get("batch_sampler")
    has_order = sampler is not None or batch_sampler is not None
    split = "train" if shuffle or has_order or context.loader.drop_last else "val"
    if not (isinstance(dataset, Samples) or settings.get("preset") or is_safe_in_workers(dataset)):
        request = without_automatic_settings(context.loader)
        is_left_out = request.num_workers == "auto" and request.engine == "auto"
        context.loader = replace(request, num_workers=0) if is_left_out else request
    samples = as_samples("train", dataset, collate_fn, options.get("classes"), context)
    if sampler is None:
        sampler = Shuffle() if shuffle else Sequential()
    order = as_sampler(samples, sampler, batch_sampler, is_whole=True)
    plan = Planned(Loaders({split: samples}, context, order, may_bucket(order)), keeps_index=True)
    return _with_plan(plan, dataset, collate_fn)


def loader_of(splits: Splits, split: str, sampler: Any, bucket: bool = False) -> DataLoader:
    """That of one of the splits that a reader has returned."""
    if split not in splits:
        raise UserError(f"{splits.name} has no split {split!r}. It has {', '.join(splits)}.")
    check(splits)
    chosen, cache = {split: splits[split]}, splits.cache
    loaders = Loaders(chosen, splits.context, sampler, bucket, cache, splits.on_sample_error)
    made = _with_plan(Planned(loaders, keeps_index=False), splits[split], None)
    made.data = splits
    return made


def _with_plan(plan: Planned, dataset: Any, collate_fn: Any) -> DataLoader:
    request, device = plan.loaders.request, plan.loaders.context.device
    for warning in plan.loaders.settings.warnings:
        log.warning(warning)
    options = {"collate_fn": collate_fn, "drop_last": request.drop_last, "device": device}
    return DataLoader(dataset, request.batch_size, sampler=plan, **options)


def settings_of(
    keywords: dict[str, Any], others: dict[str, Any], device: Device
) -> tuple[Context, dict[str, Any]]:
    """Check a loader's keywords as a config's would be, and take those of the `Context`.

    `others` has the type of each further keyword that is allowed. Those are returned as they are.
    """
    of_loader = parameters_of(LoaderRequest)[0]
    known = of_loader | others | {"seed": int, "preset": str}
    keywords = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in keywords.items()}
    for key, value in keywords.items():
        if key not in known:
            raise UserError(f"The loader has no setting {key}.{did_you_mean(key, known)}")
        if known[key] is object and isinstance(value, str):
            raise UserError(f"{key} takes an object, not {value!r}. See docs/loader.md.")
        if isinstance(value, int | float | str):
            check_value(key, value, known[key])
    preset = keywords.pop("preset", None)
    typed = {key: keywords.pop(key) for key in of_loader if key in keywords}
    request = replace(preset_named(preset) if preset else LoaderRequest(), **typed)
    chosen = torch.device(device or "cpu")
    host = detect_host(chosen.type)
    return Context(request, keywords.pop("seed", 0), host, device_index=chosen.index), keywords
