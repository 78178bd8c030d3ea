"""Run the CUDA tests, then measure training and the loader on a GPU: in ten minutes, offline.

    python benchmarks/gpu.py --cifar cifar10 --photos photos

Each part runs in a process of its own, within its share of the time, so one that fails or hangs
costs only itself. Every row is printed and added to the folder's `gpu.md` as it is measured.
With `--device cpu` the sizes are tiny: that checks this script, and measures nothing.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parent
# The parts of `gpu_parts.py`, and each one's share of the time. What one leaves goes to the rest.
PARTS = {"tests": 6, "default": 2, "held": 2, "cifar94": 4}
PARTS |= {"resnet50": 4, "text": 2, "recipes": 3, "threads": 2, "resume": 2}


def run_part(name: str, seconds: float, log: Path, environment: dict[str, str]) -> str | None:
    """What went wrong, if anything did."""
    command = [sys.executable, str(HERE / "gpu_parts.py"), name, *sys.argv[1:]]
    with open(log, "wb") as file:
        part = psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT, env=environment)
    try:
        status = part.wait(seconds)
    except psutil.TimeoutExpired:
        return f"no result within {seconds:.0f} s"
    finally:
        with suppress(psutil.Error):
            for process in (*part.children(recursive=True), part):
                with suppress(psutil.Error):
                    process.kill()
    return f"exit status {status}" if status else None


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--cifar", type=Path, help="CIFAR-10. Without it, generated shapes")
    parser.add_argument("--photos", type=Path, help="class folders. Without it, generated photos")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"))
    parser.add_argument("--only", nargs="+", choices=PARTS, default=[*PARTS])
    parser.add_argument("--seconds", type=float, default=570, help="for all of it")
    return parser


def add_row(folder: Path, *cells: str) -> None:
    with open(folder / "gpu.md", "a", encoding="utf-8") as file:
        file.write(f"| {' | '.join(cells)} |\n")


def main() -> int:
    arguments = parser().parse_args()
    out, waiting, failures = arguments.out, {name: PARTS[name] for name in arguments.only}, 0
    deadline = time.monotonic() + arguments.seconds
    out.mkdir(parents=True, exist_ok=True)
    (out / "gpu.md").write_text("| What | Result |\n| --- | --- |\n", encoding="utf-8")
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        open(out / "gpu.md", encoding="utf-8") as table,
    ):
        search = os.pathsep.join(filter(None, [str(HERE.parent / "src"), os.getenv("PYTHONPATH")]))
        environment = {"PYTHONPATH": search, "STOKER_CACHE": scratch, "HF_HUB_OFFLINE": "1"}
        for name in [*waiting]:
            seconds = (deadline - time.monotonic()) * waiting[name] / sum(waiting.values())
            del waiting[name]
            if fault := run_part(name, seconds, out / f"{name}.log", os.environ | environment):
                add_row(out, name, f"FAILED: {fault}; see {name}.log")
                failures += 1
            print(table.read(), end="", flush=True)
    print(f"Saved as {out / 'gpu.md'}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
