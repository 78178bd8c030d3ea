"""Whether data held training back, and what a run should try if it did."""

from collections.abc import Mapping
from typing import Any

MATERIAL_WAIT = 0.05  # Of the time.
LEAST_WAIT_S = 1.0
BUSY_GPU = 0.8


def why_no_change(speed: Mapping[str, Any]) -> str | None:
    """The verdict on these figures, unless the wait for data is worth doing something about."""
    busy, waited = speed.get("gpu_utilization"), speed["wait_share"] * speed["training_s"]
    if speed["wait_share"] < MATERIAL_WAIT:
        if busy is None or busy >= BUSY_GPU:
            return "data did not hold training back"
        return (
            f"data kept up, but the GPU was only {busy:.0%} busy, so its steps are too small. "
            "Try a larger loader.batch_size or a larger model"
        )
    if waited - speed["first_batch_s"] < MATERIAL_WAIT * speed["training_s"]:
        return "the wait was mostly for the first batch, which a longer run would not notice"
    if waited - speed["first_batch_s"] < LEAST_WAIT_S:
        return "the wait for data was too short to matter"
    return None


def verdict(result: dict[str, Any], cache_is_off: bool) -> str:
    """One sentence on whether data held a run back, from its result."""
    if harmless := why_no_change(result["speed"]):
        return harmless
    loader, ideas = result["loader"], ["data.cache=auto"] if cache_is_off else []
    if loader["num_workers"] and not loader["persistent_workers"]:
        ideas.append("loader.persistent_workers=true")
    ideas.append(f"loader.num_workers={max(2, 2 * loader['num_workers'])}")
    return (
        f"data held training back. Try {' or '.join(ideas)}; task=tune finds the best settings, "
        "and task=bench the slowest stage"
    )
