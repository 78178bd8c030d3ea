"""`stoker.DataLoader` under a plain Trainer, under Fabric and under Accelerate."""

import json
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.fabric import Fabric
from their_data import Noisy, Numbers

from stoker import DataLoader, SpeedMonitor

from fixtures import free_port, needs_gloo, python, write

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Watcher(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.seen = {"train": [], "val": []}

    def training_step(self, batch):
        self.seen["train"].append(batch.tolist())
        return self.weight * 1

    def validation_step(self, batch):
        self.seen["val"].append(batch.tolist())

    def predict_step(self, batch):
        return batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def trainer(**options):
    return pl.Trainer(accelerator="cpu", num_sanity_val_steps=0, **QUIET | options)


@pytest.mark.parametrize(
    "options",
    [{}, {"overfit_batches": 2}, {"limit_train_batches": 2}, {"val_check_interval": 2}],
    ids=str,
)
def test_a_trainer_sees_what_it_would_from_torchs(options):
    def seen(kind):
        torch.manual_seed(0)
        module, fitter = Watcher(), trainer(max_epochs=2, enable_checkpointing=False, **options)
        fitter.fit(module, kind(Numbers(), 4, shuffle=True), kind(Numbers(7), 4))
        fitter.validate(module, kind(Numbers(5), 4), verbose=False)
        return module.seen, torch.cat(fitter.predict(module, kind(Numbers(9), 4))).tolist()

    assert seen(DataLoader) == seen(torch.utils.data.DataLoader)


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("step", [3, 4, 6])
@pytest.mark.slow
def test_a_trainer_resumes_at_the_step(step, seed):
    def fit(checkpoint=None):
        saver = pl.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
        module, loader = Watcher(), DataLoader(Noisy(16), 4, shuffle=True, seed=seed)
        callbacks = [saver, SpeedMonitor()]
        trainer(max_epochs=3, callbacks=callbacks).fit(module, loader, ckpt_path=checkpoint)
        return module.seen["train"]

    whole, resumed = fit(), fit(f"step={step}.ckpt")
    # With no seed, later epochs draw from torch's generator, which Lightning does not store.
    exact = len(whole) if seed is not None else -step % 4
    assert len(resumed) == 12 - step and resumed[:exact] == whole[step:][:exact]


def prepared_by_fabric(loader):
    return Fabric(accelerator="cpu").setup_dataloaders(loader)


def prepared_by_accelerate(loader):
    return pytest.importorskip("accelerate").Accelerator(cpu=True).prepare(loader)


@pytest.mark.parametrize("prepared", [prepared_by_fabric, prepared_by_accelerate])
def test_a_wrapper_keeps_the_order_of_the_seed(prepared):
    def epochs(loader):
        return torch.cat([*loader, *loader]).tolist()

    expected = epochs(DataLoader(Numbers(), 4, shuffle=True, seed=3))
    assert expected[:24] != expected[24:]
    assert epochs(prepared(DataLoader(Numbers(), 4, shuffle=True, seed=3))) == expected


def test_lightnings_worker_seeds_leave_the_draws_to_the_seed(monkeypatch):
    monkeypatch.setenv("PL_SEED_WORKERS", "1")
    loader = prepared_by_fabric(DataLoader(Noisy(), 4, num_workers=2, seed=3))
    assert loader.worker_init_fn
    assert torch.equal(torch.cat([*loader]), torch.cat([*DataLoader(Noisy(), 4, seed=3)]))


LOOPS = {
    "trainer": """
from test_trainers import Watcher, trainer
module, fitter = Watcher(), trainer(max_epochs=2, devices=2, strategy="ddp")
fitter.fit(module, train)
fitter.validate(module, val)
trained, scored = module.seen.values()
predicted = [row for batch in fitter.predict(module, val) for row in batch.tolist()]
assert predicted == [*range(fitter.global_rank, 13, 2)]
""",
    "fabric": """
from lightning.fabric import Fabric
fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
seeded = (DataLoader(range(24), 12, shuffle=True, seed=seed) for seed in (1, 1, 2))
orders = [next(iter(loader)).tolist() for loader in fabric.setup_dataloaders(*seeded)]
assert orders[0] == orders[1] != orders[2]
train, val = fabric.setup_dataloaders(train, val)
trained, scored = [b.tolist() for _ in range(2) for b in train], [b.tolist() for b in val]
""",
    "accelerate": """
from accelerate import Accelerator
accelerator = Accelerator(cpu=True)
train, val = accelerator.prepare(train, val)
trained = [b.tolist() for _ in range(2) for b in train]
scored = [accelerator.gather_for_metrics(b).tolist() for b in val]
scored = scored if accelerator.is_main_process else []
""",
}


@needs_gloo
@pytest.mark.slow
@pytest.mark.parametrize("library", LOOPS)
def test_on_two_ranks_no_sample_is_sharded_or_scored_twice(library):
    script = f"""
import json, os, pathlib, torch
from stoker import DataLoader
train, val = DataLoader(range(24), 4, shuffle=True), DataLoader(range(13), 3)
{LOOPS[library]}
pathlib.Path(os.environ["RANK"]).write_text(json.dumps([trained, scored]))
# gloo's threads can abort Python while it shuts down.
torch.distributed.barrier()
os._exit(0)
"""
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}")
    ran = python(*launcher, "--master-addr=127.0.0.1", write(Path("loop.py"), script))
    assert ran.returncode == 0, ran.stderr
    trained, scored = zip(*(json.loads(Path(rank).read_bytes()) for rank in "01"), strict=True)
    epochs = [
        [row for own in trained for rows in own[at : at + 3] for row in rows] for at in (0, 3)
    ]
    assert sorted(epochs[0]) == sorted(epochs[1]) == [*range(24)] and epochs[0] != epochs[1]
    assert sorted(row for own in scored for rows in own for row in rows) == [*range(13)]
