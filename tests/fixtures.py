"""Ways to start a run, and to look at what it made."""

import copy
import csv
import io
import json
import os
import shutil
import socket
import subprocess
import sys
import wave
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

import stoker
from stoker.core.console import log_to_console
from stoker.core.project import BUILT_IN_CONF
from stoker.runs import build
from stoker.runs.config.check import check_config
from stoker.runs.config.compose import compose
from stoker.runs.config.overrides import escaped

PROJECT = Path(__file__).resolve().parents[1]
PLANTED = ("data=custom", "data.train._target_=own_data.Planted", "loader.batch_size=8")
TRAIN_PY = PROJECT / "train.py"
CONF_FILES = sorted([*PROJECT.glob("conf/**/*.yaml"), *BUILT_IN_CONF.rglob("*.yaml")])
OPTION_FILES = [
    path for path in CONF_FILES if path.parents[1].name == "conf" and path.name[0] != "_"
]
CHOICES = [f"{path.parent.name}={path.stem}" for path in OPTION_FILES]


def slow(*values):
    """A case of a parametrised test that the default suite leaves out."""
    return pytest.param(*values, marks=pytest.mark.slow)


def datamodule(root, *overrides):
    """As `stoker.datamodule`. Composing takes longer than most tests, so they share its result."""
    cfg = copy.deepcopy(composed(overrides))
    if root:
        cfg.data.root = escaped(str(root))
    log_to_console()
    return build.make_datamodule(cfg)


@cache
def composed(overrides):
    cfg = config_of(*overrides)
    check_config(cfg)
    return cfg


@cache
def config_of(*overrides):
    """What `--cfg job` shows. Tests share it, so do not change it."""
    return compose(overrides)


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def same_batches(left, right):
    if isinstance(left, torch.Tensor):
        return torch.equal(left, right)
    if isinstance(left, dict):
        return left.keys() == right.keys() and all(same_batches(left[k], right[k]) for k in left)
    return len(left) == len(right) and all(map(same_batches, left, right))


def python(*arguments, **environment):
    """Run a command in a process of its own, with its output piped. See `fork_fixtures`."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=900,
    )


def table(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def weights(run, name="last"):
    return torch.load(Path(run, "checkpoints", f"{name}.ckpt"), weights_only=True)["state_dict"]


def same_weights(left, right, name="last"):
    return same_batches([weights(left, name)], [weights(right, name)])


def stopping_at(batches, **options):
    """The override that makes a run stop itself as Ctrl-C would."""
    settings = "".join(f", {key}: {value}" for key, value in options.items())
    return f"+trainer.callbacks=[{{_target_: planted.stop_at, batches: {batches}{settings}}}]"


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def write_wav(path, frames):
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(np.asarray(frames, "<i2").tobytes())
    return path


def write_recordings(home):
    """Ramps of many lengths, which are above zero in one class and below it in the other."""
    for number in range(40):
        ramp = (8000 + 100 * number + np.arange(12 + number)) * (-1) ** number
        write_wav(home / f"sounds/{('high', 'low')[number % 2]}/{number:02}.wav", ramp)
    return home / "sounds"


def swap(one, other):
    aside = one.with_name("aside")
    for source, target in ((one, aside), (other, one), (aside, other)):
        source.rename(target)


def doctor(*overrides):
    return stoker.run("task=doctor", *overrides)


def failed(result):
    return {name: c["text"] for name, c in result["checks"].items() if c["status"] == "fail"}


CPU = "trainer.accelerator=cpu"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def together(commands):
    """Run (arguments, environment) side by side, and return the statuses and all the output."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
    started = [subprocess.Popen(words, env=os.environ | env, **options) for words, env in commands]
    output = "".join(process.communicate(timeout=600)[0] for process in started)
    return [process.returncode for process in started], output


def only_run():
    [folder] = Path("runs").iterdir()
    return json.loads((folder / "result.json").read_bytes())


needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
needs_gloo = pytest.mark.skipif(os.name == "nt", reason="gloo finds no network device under Wine")


def checkpoint(name, run="run"):
    return torch.load(f"{run}/checkpoints/{name}.ckpt", weights_only=True)


def logged(metric):
    with open("run/metrics.csv", encoding="utf-8") as file:
        return [float(row[metric]) for row in csv.DictReader(file) if row[metric]]


@contextmanager
def files_limited_to(size):
    """A full disk, as far as one file can tell."""
    resource = pytest.importorskip("resource", reason="needs a limit on the size of files")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        # pytest captures the console in files, which the limit would hit too.
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def result_of(run):
    return json.loads(Path(run, "result.json").read_bytes())


def stop(*overrides):
    with pytest.raises(KeyboardInterrupt):
        stoker.run(*overrides)


def scores(run):
    return [
        (row["step"], row["val_loss"], bool(row["train_loss"]))
        for row in table(f"{run}/metrics.csv")
    ]


def assert_resumes_exactly(command, stops):
    """Stop after each of these numbers of batches, and compare with a run that never stopped."""
    command = [*command, "trainer.max_epochs=2"]
    stoker.run(*command, "run_dir=whole")
    for at, batches in enumerate(stops):
        loader = ("loader.num_workers=0", "loader.num_workers=3")[at % 2]
        stop(*(["resume=cut"] if at else [*command, "run_dir=cut"]), stopping_at(batches), loader)
        assert json.loads(Path("cut/result.json").read_bytes())["status"] == "stopped"
    stoker.run("resume=cut", "loader.engine=processes", "loader.num_workers=1")
    assert_ends_alike("whole", "cut")


def assert_ends_alike(whole, cut):
    assert same_weights(whole, cut) and same_weights(whole, cut, "best")
    assert scores(cut) == scores(whole)
    for key in ("best_epoch", "per_class", "per_value", "monitor"):
        assert result_of(cut).get(key) == result_of(whole).get(key)
    assert table(f"{cut}/mistakes.csv") == table(f"{whole}/mistakes.csv")


def predict(checkpoint, source, *overrides):
    result = stoker.run("task=predict", f"checkpoint={checkpoint}", f"input={source}", *overrides)
    return table(result["predictions"])


def keep_only_checkpoint(command, scratch, checkpoint):
    run = scratch / "runs" / checkpoint.stem
    places = (f"run_dir={run}", f"data.cache_dir={scratch / 'cache'}")
    stoker.run(*command, *places, "monitor={metric: val_loss, mode: min}", "trainer.max_epochs=8")
    shutil.copy(run / "checkpoints/best.ckpt", checkpoint)


def points(path="points.npz", kind="classes", count=120, noisy=0):
    """Rows of three numbers, with targets that follow from them. The first `noisy` are wrong."""
    x = np.random.default_rng(0).normal(size=(count, 3)).astype(np.float32)
    y = {"classes": x.argmax(1), "tags": (x > [0, 0.5, 1]).astype(int)}.get(kind)
    y = x[:, :2] * [1000, 0.01] + [50_000, 0] if y is None else y
    y[:noisy] = x[:noisy].argmin(1) if noisy else y[:0]
    test = count // 4
    np.savez(path, x_train=x[:-test], y_train=y[:-test], x_test=x[-test:], y_test=y[-test:])
    np.save(Path(path).with_name("new.npy"), x[-test:])
    options = ("model.width=16", "model.depth=1", "optim.lr=0.03", "loader.batch_size=16")
    typed = [f"data.targets={kind}"] * (kind == "tags")
    return ("data=arrays", f"data.root={path}", *typed, *options, "data.val_share=0.25"), y[-test:]


def exported(checkpoint, *overrides, folder="out"):
    result = stoker.run("task=export", f"checkpoint={checkpoint}", f"run_dir={folder}", *overrides)
    return result["export"]


def script_answers(*files, folder="out"):
    """What the exported script prints, where neither the engine nor torch can be imported."""
    for name in ("stoker", "torch"):
        write(Path("blocked", f"{name}.py"), "raise ImportError('not installed')")
    # With an option, it is a new interpreter, which has imported neither.
    ran = python("-B", f"{folder}/predict.py", *files, PYTHONPATH="blocked")
    assert ran.returncode == 0, ran.stderr
    return [json.loads(line) for line in ran.stdout.splitlines()]
