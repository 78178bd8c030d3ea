"""The lines that open and close a run."""

from typing import Any

from tqdm import tqdm

from stoker.console import figure, log, say, size
from stoker.errors import some_of
from stoker.loading.settings import Settings


def say_data(data: dict[str, Any]) -> None:
    """The sizes of the splits, and the first few classes. `data` is that part of `result.json`."""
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
    """What was chosen goes to the console, and why to the log."""
    say("loader", f"{settings.brief()} (the reasons are in run.log)")
    log.debug(f"loader  {settings.describe()}")


def say_result(
    result: dict[str, Any], main_metrics: dict[str, float], why_no_best: str, note: str = ""
) -> None:
    """The scores, any `note` on them, the speed and the verdict of a training run."""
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
        real = "" if share is None else f"{share:.1%} of those trained on were real, not padding; "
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
    if data["is_sample"]:
        say("SAMPLE", data["sample_note"])
