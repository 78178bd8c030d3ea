"""What each further thread gives Stoker's cached loader, and what it costs the training thread.

python benchmarks/scaling.py cifar cifar10/train
"""

import argparse
import tempfile
from itertools import repeat
from pathlib import Path
from statistics import mean, median

import torch

from stoker.core.host import usable_cores

from pipelines import stoker
from workloads import WARM_UP, Batches, SimulatedDevice, Work, rate

SECONDS = 0.5


def simulated(batches: Batches, work: Work) -> tuple[float, float]:
    """The images a second, and the seconds that each step's calls took."""
    device = SimulatedDevice(work.step_s)
    return rate(batches, SECONDS, device), mean(device.calls_s[WARM_UP:])


def one_round(as_bytes: Batches, as_floats: Batches, work: Work) -> list[float]:
    ideal, undisturbed = simulated(repeat(next(as_bytes)), work)
    fed, calls_s = simulated(as_bytes, work)  # As on a GPU, which would do the normalising.
    return [rate(as_bytes, SECONDS), rate(as_floats, SECONDS), fed / ideal, calls_s / undisturbed]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", choices=["cifar", "photos"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        work = Work(args.work, args.folder.resolve(), Path(cache, "own"), usable_cores())
        loaders = {
            n: [stoker(work, f"loader.num_workers={n}", as_bytes=form)() for form in (True, False)]
            for n in range(min(work.cores, 4) + 1)
        }
        rounds = [[one_round(*pair, work) for pair in loaders.values()] for _ in range(args.rounds)]
    print("| Threads | Bytes, images/s | Normalization, images/s | Simulated | Calls |")
    print("| --: |" + " --: |" * 4)
    for threads, measured in enumerate(zip(*rounds, strict=True)):
        as_bytes, as_floats, fed, calls = map(median, zip(*measured, strict=True))
        print(f"| {threads} | {as_bytes:,.0f} | {as_floats:,.0f} | {fed:.0%} | {calls:.2f} |")
