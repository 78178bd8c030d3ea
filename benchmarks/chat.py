"""Time how long conversations take to prepare, against `datasets.map` with `apply_chat_template`.

    python benchmarks/chat.py shakespeare.txt

The conversations are cut from the words of the text file. Each way runs in a new process, and is
timed from the JSON Lines file to tokens that are ready to batch. That includes loading the
tokenizer, and excludes imports. Only Stoker also finds the replies' tokens. This needs `datasets`.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

# The warm run must follow the cold run, because it uses that run's cache.
WAYS = {
    "map": "`datasets.map`",
    "batched": "`datasets.map`, batched",
    "cold": "Stoker, cold cache",
    "warm": "Stoker, warm cache",
}


def write_conversations(source: Path, count: int, path: Path) -> None:
    """Write conversations of one to three exchanges, with lengths that have a long tail."""
    words, rng = source.read_text("utf-8").split(), random.Random(0)

    def message(role: str, log_length: float) -> dict[str, str]:
        length = 1 + int(rng.lognormvariate(log_length, 0.7))
        start = rng.randrange(max(1, len(words) - length))
        return {"role": role, "content": " ".join(words[start : start + length])}

    with open(path, "w", encoding="utf-8") as file:
        for _ in range(count):
            turns = [("user", 2.8), ("assistant", 3.8)] * rng.choice([1, 1, 2, 3])
            print(json.dumps({"messages": [message(*turn) for turn in turns]}), file=file)


def with_datasets(folder: Path, model: str, is_batched: bool) -> dict[str, float]:
    import datasets
    from transformers import AutoTokenizer

    started = time.perf_counter()
    tokenizer = AutoTokenizer.from_pretrained(model)

    def tokenise(rows: Any) -> Any:
        return tokenizer.apply_chat_template(rows["messages"], truncation=True, max_length=1024)

    cache = str(folder / f"datasets_{is_batched}")
    table = datasets.Dataset.from_json(str(folder / "chats.jsonl"), cache_dir=cache)
    table.map(tokenise, batched=is_batched, remove_columns=table.column_names)
    return {"seconds": time.perf_counter() - started}


def with_stoker(folder: Path, model: str) -> dict[str, float]:
    from transformers import AutoTokenizer  # noqa: F401

    import stoker_project.recipes.chat  # noqa: F401
    from stoker.runs.build import make_datamodule
    from stoker.runs.config.compose import compose

    places = [f"data.root={folder / 'chats.jsonl'}", f"data.cache_dir={folder / 'stoker'}"]
    cfg = compose(["experiment=chat", f"model.name={model}", *places])
    started = time.perf_counter()
    data = make_datamodule(cfg)
    seconds, real, total = time.perf_counter() - started, 0, 0
    for batch in data.train_dataloader():
        real += int(batch["attention_mask"].sum())
        total += batch["attention_mask"].numel()
    return {"seconds": seconds, "padding": 1 - real / total}


def compare(source: Path, count: int, model: str, rounds: int) -> None:
    results: dict[str, list[dict[str, float]]] = {way: [] for way in WAYS}
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            write_conversations(source, count, Path(folder, "chats.jsonl"))
            for way in WAYS:
                command = [sys.executable, __file__, folder, f"--model={model}", f"--way={way}"]
                ran = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
                results[way].append(json.loads(ran.stdout.splitlines()[-1]))
    print(f"{count:,} conversations, {model}, {os.cpu_count()} cores")
    baseline = statistics.median(result["seconds"] for result in results["map"])
    for way, name in WAYS.items():
        times = sorted(result["seconds"] for result in results[way])
        median, spread = statistics.median(times), f"{times[0]:.2f} to {times[-1]:.2f}"
        print(f"| {name} | {median:.2f} ({spread}) s | {baseline / median:.1f} |")
    print(f"Padding in Stoker's batches: {results['warm'][0]['padding']:.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path)
    parser.add_argument("--count", type=int, default=50_000)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--way", choices=WAYS, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.way in ("map", "batched"):
        print(json.dumps(with_datasets(given.source, given.model, given.way == "batched")))
    elif given.way:
        print(json.dumps(with_stoker(given.source, given.model)))
    else:
        compare(given.source, given.count, given.model, given.rounds)
