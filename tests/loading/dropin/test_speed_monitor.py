"""`stoker.SpeedMonitor`, on a clock that only the Dataset and the model move."""

from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from test_trainers import Watcher, trainer
from torch.utils.data import DataLoader

import stoker

from fixtures import table


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1.0, gpu_is_free_at=0.0, syncs=0)
    clock.perf_counter = lambda: clock.now
    monkeypatch.setattr("stoker.training.speed.time", clock)
    return clock


def fit(clock, monitor, load_s, step_s, gpu_s=0.0, **options):
    def collate(rows):
        clock.now += load_s
        return torch.tensor(rows)

    class Slow(Watcher):
        def training_step(self, batch):
            clock.gpu_is_free_at = max(clock.gpu_is_free_at, clock.now) + gpu_s
            clock.now += step_s
            return self.weight * 1

        def validation_step(self, batch):
            clock.now += 100

    loader = DataLoader(range(160), 4, collate_fn=collate)
    fitter = trainer(max_epochs=2, callbacks=monitor, enable_checkpointing=False, **options)
    fitter.fit(Slow(), loader, DataLoader(range(1), collate_fn=collate))
    return fitter


@pytest.mark.parametrize(
    ("wait", "verdict"), [(0.0, "did not hold training back"), (0.6, "Pass num_workers=")]
)
def test_it_logs_the_wait_and_names_one_change(clock, wait, verdict, capsys):
    options = {"logger": CSVLogger("logs"), "val_check_interval": 15}
    fitter = fit(clock, stoker.SpeedMonitor(), wait, 1 - wait, **options)
    rows = table(f"{fitter.log_dir}/metrics.csv")
    assert [float(row["wait_share"]) for row in rows] == pytest.approx([wait] * 2, abs=1e-3)
    assert [float(row["samples_per_s"]) for row in rows] == pytest.approx([4] * 2, abs=1e-3)
    assert verdict in capsys.readouterr().out


@pytest.mark.parametrize(("gpu_s", "idle_share"), [(1.0, 0.0), (0.5, 0.5)])
def test_a_wait_counts_only_while_the_gpu_is_idle(clock, monkeypatch, gpu_s, idle_share):
    class Event:
        def __init__(self, enable_timing):
            self.passed_at = None

        def record(self):
            self.passed_at = max(clock.now, clock.gpu_is_free_at)

        def query(self):
            return self.passed_at <= clock.now

        def synchronize(self):
            clock.syncs += not self.query()

        def elapsed_time(self, later):
            return 1000 * (later.passed_at - self.passed_at)

    class OnGpu(stoker.SpeedMonitor):
        def on_train_start(self, trainer, pl_module):
            super().on_train_start(trainer, SimpleNamespace(device=torch.device("cuda")))

    monkeypatch.setattr(torch.cuda, "Event", Event)
    fit(clock, monitor := OnGpu(), load_s=0.9, step_s=0.1, gpu_s=gpu_s)
    assert monitor.figures()["wait_share"] == pytest.approx(idle_share, abs=0.03)
    assert clock.syncs <= 2
