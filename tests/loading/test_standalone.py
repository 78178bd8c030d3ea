"""`stoker.loader` in a plain loop, under a plain Trainer and under torchrun."""

import io
import json
from itertools import islice
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import UserError

from fixtures import free_port, needs_gloo, python, write
from own_data import Points

POINTS = ("data=custom", "data.train._target_=own_data.Points", "data.val_share=0")


def points(count=60, **settings):
    return stoker.loader(Points(count), **{"shuffle": True, "num_workers": 0} | settings)


def rows(batches):
    return [inputs.tolist() for inputs, _ in batches]


def test_it_gives_the_batches_of_a_run():
    data = stoker.datamodule(*POINTS, "loader.batch_size=8", "loader=single", "seed=3")
    with points(batch_size=8, seed=3, num_workers=2) as loader:
        assert (len(loader), loader.classes, len(loader.dataset)) == (8, ["low", "high"], 60)
        for _ in range(2):
            assert rows(loader) == rows(data.train_dataloader())


def test_without_shuffling_every_sample_comes_once_and_in_order():
    loader = points(
        17, shuffle=False, batch_size=8, collate_fn=lambda own: [int(x[0]) for x, _ in own]
    )
    assert [*loader] == [[*range(8)], [*range(8, 16)], [16]] == [*loader]


@given(st.integers(2, 20), st.integers(2, 6), st.integers(0, 25), st.booleans())
def test_a_state_resumes_exactly_at_any_step(count, batch_size, steps, sets_epoch):
    def endless(loader, epoch):
        while True:
            if sets_epoch:
                loader.set_epoch(epoch)
            yield from loader
            epoch += 1

    first, second = (points(count, batch_size=batch_size) for _ in range(2))
    batches = endless(first, 0)
    for _ in islice(batches, steps):
        pass
    file = io.BytesIO()
    torch.save(first.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    second.load_state_dict(state)
    assert rows(islice(endless(second, state["epoch"]), 7)) == rows(islice(batches, 7))


def test_a_look_at_one_batch_costs_the_epoch_nothing():
    loader = points(batch_size=8)
    next(iter(loader))
    loader.set_epoch(0)
    assert rows(loader) == rows(points(batch_size=8))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_size": 0}, "batch_size=0 is not valid"),
        ({"num_worker": 1}, "Did you mean num_workers"),
        ({"engine": "thread"}, "'threads'"),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(UserError, match=message):
        points(**settings)


def test_a_state_of_other_batches_is_refused():
    with pytest.raises(
        UserError, match="saved with batch_size=8, but the loader now has batch_size=4"
    ):
        points(batch_size=4).load_state_dict(points(batch_size=8).state_dict())


class Watcher(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch):
        self.seen.append(batch[0].tolist())
        return self.weight * 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.mark.parametrize("step", [3, 4, 6])
def test_a_plain_trainer_gets_each_epoch_and_resumes_at_the_step(step):
    def fit(checkpoint=None):
        saver = pl.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        module = Watcher()
        trainer = pl.Trainer(max_epochs=3, accelerator="cpu", callbacks=saver, **quiet)
        trainer.fit(module, points(32, batch_size=8), ckpt_path=checkpoint)
        return module.seen

    loader, whole = points(32, batch_size=8), fit()
    assert whole == rows(loader) + rows(loader) + rows(loader)
    assert fit(f"step={step}.ckpt") == whole[step:]


def test_a_plain_trainer_predicts_every_sample():
    class Echo(pl.LightningModule):
        def predict_step(self, batch):
            return batch[0][:, 0]

    trainer = pl.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    predicted = trainer.predict(Echo(), points(20, batch_size=8, shuffle=False))
    assert torch.cat(predicted).tolist() == [*range(20)]


@needs_gloo
@pytest.mark.slow
@pytest.mark.new_interpreters
def test_under_torchrun_the_ranks_share_each_step():
    script = """
import json, pathlib, sys, torch, stoker
from own_data import Points
loader = stoker.loader(Points(32), shuffle=True, batch_size=4, num_workers=0)
torch.distributed.init_process_group("gloo")
steps = [inputs[:, 0].tolist() for inputs, _ in loader]
assert len(loader) == 4 and not {"hydra", "lightning", "omegaconf"} & set(sys.modules)
pathlib.Path(f"{torch.distributed.get_rank()}.json").write_text(json.dumps(steps))
"""
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}")
    ran = python(*launcher, "--master-addr=127.0.0.1", write(Path("loop.py"), script))
    assert ran.returncode == 0, ran.stderr
    shares = [json.loads(Path(f"{rank}.json").read_bytes()) for rank in (0, 1)]
    together = [sorted(first + second) for first, second in zip(*shares, strict=True)]
    assert together == [sorted(inputs[:, 0].tolist()) for inputs, _ in points(32, batch_size=8)]
