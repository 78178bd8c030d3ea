"""The lines that open and close a run."""

from typing import Any

from tqdm import tqdm

from stoker.console import log, say, size


def say_data(data: dict[str, Any]) -> None:
    counts = " / ".join(f"{count:,} {split}" for split, count in data["counts"].items() if count)
    cache = {
        "none": "not cached",
        "stream": "streamed",
        "disk": f"cached on disk ({size(data['cache_bytes'])})",
        "memory": f"cached in memory ({size(data['cache_bytes'])})",
    }[data["cache"]]
    if data["cached_share"] is not None:
        cache = f"{data['cached_share']:.0%} {cache}"
    classes = f"{len(data['classes']):,} classes" if data["classes"] else "no classes"
    say("data", f"{data['name']}: {counts}, {classes}, {cache}")


def say_result(result: dict[str, Any], main_metrics: dict[str, float]) -> None:
    data, speed = result["data"], result["speed"]
    scores = ", ".join(f"{k} {v:.4f}" for k, v in main_metrics.items() if not k.startswith("train"))
    best = result["best_epoch"]
    chosen = f"best epoch, {best}" if best else "final weights, as nothing was validated"
    log.info("")
    say("result", f"{scores or 'no scores'} ({chosen})")
    sizes, split = data["class_counts"], result.get("per_class", {}).get("split")
    if split and sizes and max(sizes) >= 2 * min(sizes):
        names = [
            "balanced_accuracy",
            "macro_f1",
            "head_accuracy",
            "middle_accuracy",
            "tail_accuracy",
        ]
        found = ((name, result["metrics"].get(f"{split}_{name}")) for name in names)
        say("classes", f"{split}: " + ", ".join(f"{k} {v:.4f}" for k, v in found if v is not None))
    if "test" in data["unlabelled"]:
        say("", "The test split has no labels, so it has no score.")
    if data["skipped"]:
        say("skipped", f"{data['skipped']:,} unreadable, listed in the log and in result.json")
    if text := result.get("text"):
        say(
            "tokens",
            f"{text['real_token_share']:.1%} of those trained on were real, not padding; "
            f"{text['truncated_share']:.1%} of texts were cut to {text['max_length']} tokens",
        )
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
