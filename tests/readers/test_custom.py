import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import stoker
from stoker import UserError

from fixtures import PLANTED, slow, table
from own_data import Points

POINTS = ("data=custom", "data.train._target_=own_data.Points", "loader.batch_size=8")


@pytest.fixture
def custom():
    made = []

    def make(*overrides):
        made.append(stoker.datamodule(*POINTS, *overrides))
        return made[-1]

    yield make
    for datamodule in made:
        datamodule.close()


def epoch(loader):
    return torch.cat([inputs for inputs, _ in loader])


@pytest.mark.parametrize("loader", ["auto", slow("windows_safe"), "notebook"])
def test_random_datasets_and_samplers_repeat_under_every_engine(custom, loader):
    sampler = "data.sampler=torch.utils.data.RandomSampler"
    inline = custom("loader=single", sampler).train_dataloader()
    other = custom(f"loader={loader}", sampler).train_dataloader()
    first, second = epoch(inline), epoch(inline)
    assert torch.equal(first, epoch(other)) and torch.equal(second, epoch(other))
    assert first[:, 0].tolist() != second[:, 0].tolist() and len(first[:, 3:].unique()) == 3 * 54


def test_the_hold_out_is_stratified_and_weighted_sampling_works(custom):
    data = custom("sampler=weighted", "sampler.num_samples=400", "loader=single")
    assert (data.classes, data.summary.class_counts) == (["low", "high"], [45, 9])
    trained, held = epoch(data.train_dataloader()), epoch(data.val_dataloader())
    assert 0.4 < trained[:, 2].mean() / 9 < 0.6
    assert set(trained[:, 0].tolist()).isdisjoint(held[:, 0].tolist())


def test_a_collate_and_batch_sampler_pass_through_untouched(custom):
    loader = custom(
        "data.collate_fn=own_data.bundle", "data.batch_sampler=own_data.ByClass"
    ).train_dataloader()
    kinds = [[{item % 6 == 0 for item in batch.items} for batch in loader] for _ in range(2)]
    assert kinds == [[{False}, {True}], [{True}, {False}]]
    assert (len(loader), loader.last_count) == (2, 45)


def test_a_worker_init_fn_finds_the_users_dataset(custom):
    data = custom("loader.worker_init_fn=own_data.open_in_worker", "loader.num_workers=2")
    assert set(epoch(data.train_dataloader())[:, 1].tolist()) == {0, 1}


def test_what_cannot_be_sent_to_a_worker_is_named(custom):
    with pytest.raises(UserError, match=r"own_data\.Points\.__init__\.<locals>\.<lambda> cannot"):
        epoch(custom("+data.train.poison=true", "loader=windows_safe").train_dataloader())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.train._target_=builtins.object"], "must be a Dataset"),
        (["+data.train.count=0"], "is empty"),
        (["+data.train.classes=null", "sampler=weighted"], "needs a Dataset with `classes`"),
        (["+data.train.classes=null"], "has no classes"),
        (["+data.test={_target_: own_data.Points, classes: [high]}"], "labels would be mixed up"),
        (["data.sampler=[1,2]"], "held out for validation"),
        (["data.sampler=[1,99]", "data.val_share=0"], "whole numbers from 0 to 59"),
        (["data.collate_fn=own_data.nothing"], "cannot be imported"),
    ],
)
def test_mistakes_are_explained(overrides, message):
    with pytest.raises(UserError, match=message):
        stoker.run(*POINTS, "loader=single", *overrides)


def test_a_new_dataset_takes_one_python_file_and_one_yaml_file(monkeypatch):
    Path("my_data.py").write_text(
        "import torch\n"
        "class Signs:\n"
        "    classes = ['minus', 'plus']\n"
        "    def __init__(self, count): self.x = torch.randn(count, 1).sign()\n"
        "    def __len__(self): return len(self.x)\n"
        "    def __getitem__(self, row): return self.x[row], int(self.x[row] > 0)\n",
        encoding="utf-8",
    )
    Path("conf/data").mkdir(parents=True)
    Path("conf/data/signs.yaml").write_text(
        "# @package _global_\ndefaults: [custom]\n"
        "data:\n  train: {_target_: my_data.Signs, count: 600}\n",
        encoding="utf-8",
    )
    monkeypatch.syspath_prepend(Path.cwd())
    result = stoker.run("data=signs", "trainer.max_epochs=4", "loader=single")
    assert result["metrics"]["val_accuracy"] == 1 and result["speed"]["wait_share"] > 0
    assert result["per_class"]["recall"] == {"minus": 1, "plus": 1}


@pytest.mark.slow
def test_the_regression_example_learns_and_assumes_no_classes():
    result = stoker.run(
        "experiment=regression", "trainer.max_epochs=3", "loader=single", "run_dir=run"
    )
    assert result["metrics"]["test_mae"] < 0.5  # Guessing the mean would be off by about 3.
    assert not result["data"]["classes"] and not Path("run/classes.csv").exists()


@pytest.mark.parametrize("suits_threads", [True, False])
def test_a_dataset_from_a_notebook_cell_gets_threads_or_the_reason_why_not(
    monkeypatch, custom, suits_threads
):
    cell = type("Cell", (Points,), {"__module__": "__main__", "suits_threads": suits_threads})
    monkeypatch.setitem(sys.modules, "__main__", SimpleNamespace(Cell=cell))
    data = custom("data.train._target_=__main__.Cell", "loader=windows_safe")
    assert (data.loaders.settings.engine, data.loaders.settings.num_workers > 0) == (
        "threads",
        suits_threads,
    )
    assert suits_threads or "suits_threads = True" in data.loaders.settings.describe()
    assert len(epoch(data.train_dataloader())) > 1


@pytest.mark.parametrize(
    ("label", "message"),
    [
        (2, "the label 2, and with 2 classes"),
        (-1, "the label -1,"),
        (0.5, r"the label 0\.5,"),
        ("high", r"labels such as .'high'"),
        ("[0, 1]", r"labels of the shape \[2\]"),
    ],
)
def test_a_label_that_is_no_class_number_is_named(label, message):
    with pytest.raises(UserError, match=message):
        stoker.run(*PLANTED, "loader=single", f"+data.train.label={label}")


def test_a_network_is_given_the_further_tensors_that_it_names_and_the_rest_are_said(capsys):
    command = (*PLANTED, "data.train._target_=own_data.Patients", "loader=single", "optim.lr=0.3")
    result = stoker.run(*command, "model._target_=own_data.ByAge", "trainer.max_epochs=1")
    assert result["metrics"]["val_accuracy"] == 1 and "not given" not in capsys.readouterr().out
    stoker.run(*command, "model.width=4", "trainer.max_epochs=1")
    assert "the network is not given `age`" in capsys.readouterr().out


def test_a_hold_out_that_shares_random_transforms_is_warned_of(custom, capsys):
    custom("data.train._target_=own_data.Planted", "loader=single")
    assert not capsys.readouterr().err
    custom("loader=single")
    assert "scored with training's random transforms" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_predicts_on_its_own_test_dataset_or_on_one_that_is_named():
    def predicted(*keys):
        allowed = "allow_targets=[own_data.Points,own_data.Classes]"
        result = stoker.run("task=predict", "checkpoint=r", allowed, "loader=single", *keys)
        return len(table(result["predictions"]))

    test = "data.test={_target_:own_data.Points,count:7}"
    stoker.run(*POINTS, test, "loader=single", "trainer.max_epochs=1", "run_dir=r")
    assert predicted() == 7
    assert predicted("+data.test._target_=own_data.Points", "+data.test.count=11") == 11
