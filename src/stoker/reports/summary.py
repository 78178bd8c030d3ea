"""The console lines that open and close a run, including whether data loading slowed it down."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tqdm import tqdm

from stoker.core.console import figure, log, say, size
from stoker.core.errors import some_of
from stoker.core.host import usable_cores
from stoker.loading.settings import Settings

# Waiting for data matters if it takes this fraction of the time, and at least this many seconds.
MATERIAL_WAIT, LEAST_WAIT_S = 0.05, 1.0
BUSY_GPU = 0.8


class LoaderFacts(NamedTuple):
    """The properties of the training loader that the advice on speed depends on."""

    workers: int
    # Whether most of the wait was for workers that start again in each epoch.
    restarts_workers: bool = False
    is_stream: bool = False
    # Advice on how to cache the samples, if they are not cached yet.
    cache_advice: str | None = None
    why_no_workers: str | None = None
    # The prefix of settings in the advice: "loader." for config keys, and "" for Python arguments.
    prefix: str = ""


def verdict(speed: Mapping[str, Any], loader: LoaderFacts | None) -> str:
    """Say in a sentence whether data loading limited the measured `speed`, with any advice.

    `loader` is None if the training batches do not come from a DataLoader.
    """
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
    tasks = " task=tune finds the best settings, and task=bench the slowest stage."
    return f"data held training back. {_advice(loader)}{tasks if loader and loader.prefix else ''}"


def _advice(loader: LoaderFacts | None) -> str:
    """Return the one change that would help most."""
    if loader is None:
        return "Prefetch the batches in the workers of a stoker.DataLoader."
    workers, prefix = loader.workers, loader.prefix
    if prefix and loader.cache_advice:
        return loader.cache_advice
    if not workers and loader.why_no_workers:
        return f"There are no workers: {loader.why_no_workers}. Change that, or pass num_workers."
    if workers and loader.restarts_workers:
        return (
            f"The wait is for workers that start each epoch. Pass {prefix}persistent_workers=True."
        )
    if workers < usable_cores() - 1 or not workers:
        if loader.is_stream:
            return "Give the DataLoader workers, and let each read its own part of the stream."
        return f"Pass {prefix}num_workers={max(min(8, usable_cores()), 2 * workers)}."
    return (
        loader.cache_advice
        or "Every core is busy. Use lighter transforms, or move them to the GPU."
    )


def say_data(data: dict[str, Any]) -> None:
    """Log the split sizes and the first few classes, given the `data` part of `result.json`."""
    counts = " / ".join(f"{count:,} {split}" for split, count in data["counts"].items() if count)
    cache = {
        "none": "not cached",
        "stream": "streamed",
        "disk": f"cached on disk ({size(data['cache_bytes'])})",
        "memory": f"cached in memory ({size(data['cache_bytes'])})",
        "device": "held on the device",
    }[data["cache"]]
    if data["cached_share"] is not None:
        cache = f"{data['cached_share']:.0%} {cache}"
    kind = data["targets"] or "classes"
    classes = f"{len(data['classes']):,} {kind}" if data["classes"] else "no classes"
    classes = "values" if kind == "values" else classes
    say("data", f"{data['name']}: {counts or 'of unknown size'}, {classes}, {cache}")
    if data["classes"]:
        say(kind, some_of((" ".join(name.split())[:40] for name in data["classes"]), 5))


def say_loader(settings: Settings) -> None:
    """Print the chosen loader settings, and write the reasons for them to the log file."""
    say("loader", f"{settings.brief()} (the reasons are in run.log)")
    log.debug(f"loader  {settings.describe()}")


def say_result(
    result: dict[str, Any], main_metrics: dict[str, float], why_no_best: str, note: str = ""
) -> None:
    """Log a training run's scores, any `note` on them, its speed and the verdict on loading."""
    data, speed, best = result["data"], result["speed"], result["best_epoch"]
    held_out = {k: v for k, v in main_metrics.items() if not k.startswith("train")}
    scores = ", ".join(f"{k} {figure(value)}" for k, value in (held_out or main_metrics).items())
    chosen = f"best epoch, {best}" if best else f"final weights, as {why_no_best}"
    log.info("")
    say("result", f"{scores or 'no scores'} ({chosen})")
    if note:
        say("", note)
    sizes, split = data["class_counts"], result.get("per_class", {}).get("split")
    if split and sizes and max(sizes) >= 2 * min(sizes) and data["targets"] != "tags":
        names = [
            "balanced_accuracy",
            "macro_f1",
            "head_accuracy",
            "middle_accuracy",
            "tail_accuracy",
        ]
        found = ((name, result["metrics"].get(f"{split}_{name}")) for name in names)
        say("balance", f"{split}: " + ", ".join(f"{k} {v:.4f}" for k, v in found if v is not None))
    if "test" in data["unlabelled"]:
        say("", "The test split has no labels, so it has no score.")
    if data["skipped"]:
        say("skipped", f"{data['skipped']:,} unreadable, listed in left_out.csv")
    if text := result.get("text"):
        share = text["real_token_share"]
        real = "" if share is None else f"{share:.1%} of training tokens were not padding; "
        cut = f"{text['truncated_share']:.1%} of texts were cut to {text['max_length']} tokens"
        say("tokens", real + cut)
    say(
        "speed",
        f"{speed['samples_per_s']:,.0f} samples/s, waited for data {speed['wait_share']:.2%} of "
        f"the time, first batch in {speed['first_batch_s']:.3f} s, "
        f"{tqdm.format_interval(speed['total_s'])} in all",
    )
    busy = speed["gpu_utilization"]
    gpu = "" if busy is None else f", GPU {busy:.0%} busy"
    say("usage", f"{size(speed['peak_memory_bytes'])} of memory at most, with workers{gpu}")
    say("verdict", result["verdict"])
    say("saved", result["run_dir"])
