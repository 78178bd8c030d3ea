"""`stoker.loader`, and the code that it shares with `image_loader` and `text_loader`."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from stoker.core.annotations import check_value, parameters_of
from stoker.core.console import log
from stoker.core.errors import UserError, did_you_mean
from stoker.core.host import detect_host
from stoker.loading.context import Context
from stoker.loading.dataset_samples import as_sampler, as_samples, may_bucket
from stoker.loading.loader import DataLoader, Device
from stoker.loading.plan import Sampler, Sequential, Shuffle
from stoker.loading.pool import WorkerPool, is_safe_in_workers
from stoker.loading.samplers import SamplerPlan
from stoker.loading.settings import LoaderRequest, preset_named


def loader(
    dataset: Any,
    batch_size: int = LoaderRequest.batch_size,
    *,
    shuffle: bool = False,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    device: Device = None,
    **settings: Any,
) -> DataLoader:
    """Return a `DataLoader` that orders and shards a map-style Dataset as a training run does.

    Each loop over the loader is the next epoch. Once `torch.distributed` is initialised, the loader
    returns this rank's shard of every step.

    Without `shuffle`, a sampler or `drop_last`, the loader is for evaluation. Every epoch is then
    the same, and each sample appears exactly once across the ranks, so the ranks may have different
    numbers of batches.

    Args:
        dataset: A map-style Dataset, or `Samples`.
        batch_size: The number of samples in a batch, on each rank.
        shuffle: If True, the samples are shuffled in every epoch.
        collate_fn: A function that merges a list of samples into a batch.
        device: If set, batches are moved to this device.
        **settings: `sampler`, `batch_sampler`, `classes`, `seed`, `preset`, and any `loader.*` key,
            such as `num_workers`.

    Returns:
        A `stoker.DataLoader`.

    Example:
        >>> batches = stoker.loader(dataset, 64, shuffle=True, seed=1, device="cuda")
    """
    known = dict.fromkeys(("sampler", "batch_sampler", "classes"), Any)
    context, options = settings_of({"batch_size": batch_size, **settings}, known, device)
    sampler, batch_sampler = options.get("sampler"), options.get("batch_sampler")
    has_order = sampler is not None or batch_sampler is not None
    split = "train" if shuffle or has_order or context.loader.drop_last else "val"
    if not (settings.get("preset") or is_safe_in_workers(dataset)):
        request = replace(context.loader, pin_memory=context.loader.pin_memory is True)
        is_left_out = request.num_workers == "auto" and request.engine == "auto"
        context.loader = replace(request, num_workers=0) if is_left_out else request
    samples = as_samples("train", dataset, collate_fn, options.get("classes"), context)
    if sampler is None:
        sampler = Shuffle() if shuffle else Sequential()
    order = as_sampler(samples, sampler, batch_sampler, is_whole=True)
    pool = WorkerPool.for_samples({split: samples}, context)
    return _on_own_pool(pool, order, may_bucket(order), dataset=dataset)


def _on_own_pool(
    pool: WorkerPool, sampler: Sampler | SamplerPlan, bucket: bool, **options: Any
) -> DataLoader[Any]:
    for warning in pool.settings.warnings:
        log.warning(warning)
    [split], device = pool.splits, pool.context.device
    return DataLoader.of_split(pool, split, sampler, bucket, device=device, **options)


def settings_of(
    keywords: dict[str, Any], others: dict[str, Any], device: Device
) -> tuple[Context, dict[str, Any]]:
    """Validate a loader's keyword arguments as config values, and build a `Context` from them.

    `others` maps each further keyword that is allowed to its type. Those keywords are returned
    unchanged, after the context.
    """
    of_loader = parameters_of(LoaderRequest)[0]
    known = of_loader | others | {"seed": int, "preset": str}
    keywords = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in keywords.items()}
    for key, value in keywords.items():
        if key not in known:
            raise UserError(f"The loader has no setting {key}.{did_you_mean(key, known)}")
        if known[key] is object and isinstance(value, str):
            raise UserError(f"{key} takes an object, not the text {value!r}. Pass the object.")
        if isinstance(value, int | float | str):
            check_value(key, value, known[key])
    preset = keywords.pop("preset", None)
    typed = {key: keywords.pop(key) for key in of_loader if key in keywords}
    request = replace(preset_named(preset) if preset else LoaderRequest(), **typed)
    chosen = torch.device(device or "cpu")
    host = detect_host(chosen.type)
    return Context(request, keywords.pop("seed", 0), host, device_index=chosen.index), keywords
