"""Measure what padding costs, how fast text batches come, and how memory grows with the file.

    python benchmarks/texts.py padding banking77
    python benchmarks/texts.py batches banking77
    python benchmarks/texts.py memory  banking77

The folder holds a `train.csv` of `text,label` with a header. All three use the default model.
"""

import argparse
import csv
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import psutil

PADDINGS = {
    "Fixed, to 128": ["data.padding=max_length", "data.bucket=false"],
    "To each batch's longest": ["data.bucket=false"],
    "That, with buckets (the default)": [],
}


def take_turns(rows: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    rates: dict[str, list[float]] = {name: [] for name in rows}
    for _ in range(rounds + 1):
        for name, measure in rows.items():
            rates[name].append(measure())
    return {name: measured[1:] for name, measured in rates.items()}  # The first round warms up.


def show(rates: dict[str, list[float]], unit: str, notes: dict[str, str] | None = None) -> None:
    baseline = statistics.median(next(iter(rates.values())))
    for name, measured in rates.items():
        rate, note = statistics.median(measured), f" {notes[name]} |" if notes else ""
        spread = f"{min(measured):,.0f} to {max(measured):,.0f}"
        print(f"| {name} |{note} {rate:,.0f} ({spread}) {unit} | {rate / baseline:.1f} |")


def forever(loader: Iterable[Any]) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.repeat(loader))


def padding(folder: Path, rounds: int) -> None:
    import torch

    from stoker.runs.build import build, make_datamodule, make_module
    from stoker.runs.config.compose import compose
    from stoker.training.trainer import auto_precision, device_type

    device = device_type("auto")
    mixed = auto_precision(device) == "bf16-mixed"

    def row(overrides: list[str]) -> tuple[Callable[[], float], str]:
        cfg = compose(["data=text", f"data.root={folder}", "data.max_length=128", *overrides])
        data = make_datamodule(cfg)
        masks = [batch["attention_mask"] for batch in data.train_dataloader()]
        real = sum(mask.sum().item() for mask in masks) / sum(mask.numel() for mask in masks)
        module = make_module(cfg, data).to(device)
        optimizer = build(cfg, "optim")(module, 1000)["optimizer"]
        batches = forever(data.train_dataloader())

        def measure() -> float:
            texts, started = 0, time.perf_counter()
            while time.perf_counter() - started < 8:
                batch = {key: value.to(device) for key, value in next(batches).items()}
                with torch.autocast(device, torch.bfloat16, enabled=mixed):
                    loss = torch.nn.functional.cross_entropy(module(batch), batch["label"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                texts += len(batch["label"])
            loss.item()
            return texts / (time.perf_counter() - started)

        return measure, f"{real:.1%}"

    rows = {name: row(overrides) for name, overrides in PADDINGS.items()}
    rates = take_turns({name: measure for name, (measure, _) in rows.items()}, rounds)
    print(f"{device}, {'bf16-mixed' if mixed else '32-true'}")
    show(rates, "texts/s", {name: real for name, (_, real) in rows.items()})


def batches(folder: Path, rounds: int) -> None:
    import torch
    from transformers import AutoTokenizer

    import stoker

    data = stoker.datamodule("data=text", f"data.root={folder}", "data.val_share=0")
    tokenizer = AutoTokenizer.from_pretrained(data.splits.preprocessing["model"])
    samples = [(text, data.classes.index(label)) for text, label in read_rows(folder)]

    def collate(rows: list[tuple[str, int]]) -> Any:
        texts, labels = zip(*rows, strict=True)
        batch = tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")
        return {**batch, "label": torch.tensor(labels)}

    def rate(loader: Iterable[Any]) -> float:
        count, started = 0, time.perf_counter()
        while time.perf_counter() - started < 1:
            count += sum(1 for _ in loader)
        return count / (time.perf_counter() - started)

    stock = torch.utils.data.DataLoader(samples, 32, shuffle=True, collate_fn=collate)
    rows = {
        "Tokenising in the collate": lambda: rate(stock),
        "Stoker": lambda: rate(data.train_dataloader()),
    }
    show(take_turns(rows, rounds), "batches/s")


def memory(folder: Path, rounds: int) -> None:
    """Set up on a cold cache and load one whole epoch, in a process that is watched from here."""
    script = (
        "import sys, stoker; data = stoker.datamodule(*sys.argv[1:]); "
        "texts = sum(len(batch['label']) for batch in data.train_dataloader()); "
        "assert texts == data.summary.counts['train']"
    )
    for count in (500_000, 5_000_000):
        with tempfile.TemporaryDirectory() as scratch:
            table = Path(scratch, "train.csv")
            with open(table, "w", encoding="utf-8", newline="") as file:
                rows = itertools.islice(itertools.cycle(read_rows(folder)), count)
                csv.writer(file).writerows(itertools.chain([("text", "label")], rows))
            for kind in ("text", "text_stream"):
                settings = [
                    f"data={kind}",
                    f"data.root={table}",
                    f"data.cache_dir={scratch}/{kind}",
                ]
                command, started = [sys.executable, "-c", script, *settings], time.perf_counter()
                child, peak = psutil.Popen(command, stdout=subprocess.DEVNULL), 0
                while child.poll() is None:
                    used = child.memory_info()  # Mapped files are left out: the OS can drop them.
                    peak = max(peak, used.rss - getattr(used, "shared", 0))
                    time.sleep(0.02)
                assert child.returncode == 0
                seconds = time.perf_counter() - started
                print(
                    f"| `{kind}` | {count:,} | {peak / 1e6:,.0f} MB | {seconds:.0f} s |", flush=True
                )


def read_rows(folder: Path) -> list[list[str]]:
    with open(folder / "train.csv", encoding="utf-8", newline="") as file:
        return list(csv.reader(file))[1:]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["padding", "batches", "memory"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    globals()[arguments.what](arguments.folder, arguments.rounds)
