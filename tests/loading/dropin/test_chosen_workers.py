"""Workers that are left out are chosen, and never change what a script gets."""

import multiprocessing
import os
from pathlib import Path

import pytest
import torch
from PIL import Image
from their_data import (
    Config,
    Configured,
    Counting,
    Holding,
    LazyRecords,
    Lines,
    Numbers,
    Scaled,
    Whereabouts,
    mark_worker,
)
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import ImageFolder

import stoker
from stoker import DataLoader, UserError

from fixtures import needs_fork, python, slow, write

SLOW = 0.001
SCRIPT = """
import multiprocessing, time, torch
from stoker import DataLoader
multiprocessing.set_start_method("spawn", force=True)

class Slow(torch.utils.data.Dataset):
    def __init__(self, change):
        self.change = change
    def __len__(self):
        return 24
    def __getitem__(self, index):
        time.sleep(0.002)
        return self.change(index)

{guard}
    loader = DataLoader(Slow({change}), 4, preset="auto")
    assert torch.cat([*loader, *loader]).tolist() == [*range(24)] * 2
    print(loader.settings.num_workers > 0, loader.settings.reasons["num_workers"])
"""


def values(loader):
    return torch.cat([*loader]).tolist()


def process_of(image):
    return os.getpid()


def only_in_main_process(image):
    assert not torch.utils.data.get_worker_info()
    return 7


def folder(transform):
    for number in range(8):
        Path("photos/a").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(f"photos/a/{number}.png")
    return ImageFolder("photos", transform)


@pytest.mark.parametrize("make", [DataLoader, stoker.loader])
def test_a_dataset_of_an_unknown_class_gets_workers_only_from_a_preset(make):
    def processes(**options):
        with make(Whereabouts(), 4, **options) as loader:
            return {int(batch[1][0]) for batch in loader}

    assert processes() == {os.getpid()}
    assert os.getpid() not in processes(preset="auto")


def test_torchvisions_datasets_and_cached_ones_get_workers():
    photos = folder(process_of)
    for dataset in (photos, ConcatDataset([Subset(photos, [0, 1]), photos])):
        with DataLoader(dataset, 4) as loader:
            assert os.getpid() not in torch.cat([processes for processes, _ in loader])
    with DataLoader(stoker.cached(Numbers(), process_of), 4) as loader:
        assert os.getpid() not in values(loader)


def test_the_calling_thread_takes_over_from_a_chosen_worker_that_fails():
    loader = DataLoader(folder(only_in_main_process), 4)
    assert [images.tolist() for images, _ in loader] == [[7] * 4] * 2
    assert "failed with AssertionError" in loader.settings.reasons["num_workers"]


def test_a_dataset_that_keeps_state_stays_in_the_calling_thread():
    loader = DataLoader(Counting(), 4)
    assert values(loader) + values(loader) == [*range(1, 49)]


def lazy_loader_of_a_run(*overrides):
    command = ("data=custom", "data.train._target_=their_data.LazyRecords", "loader.batch_size=8")
    return stoker.datamodule(*command, "loader.num_workers=2", *overrides).train_dataloader()


def lazy_loader_after_caching():
    stoker.cached(dataset := LazyRecords())
    return torch.utils.data.DataLoader(dataset, 8, num_workers=2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(LazyRecords(), 8),
        lambda: DataLoader(LazyRecords(), 8, preset="auto"),
        lambda: stoker.loader(LazyRecords(), 8, num_workers=2),
        lazy_loader_after_caching,
        lazy_loader_of_a_run,
        slow(lambda: lazy_loader_of_a_run("loader=windows_safe")),
    ],
)
def test_a_file_that_is_opened_on_first_use_gives_the_right_records(make):
    asked, read = map(torch.cat, zip(*make(), strict=True))
    assert len(asked) >= 180 and torch.equal(asked, read)


def test_an_open_file_is_not_shared():
    Path("bytes").write_bytes(bytes(range(24)))
    with Path("bytes").open("rb") as file:
        loader = DataLoader(Lines(file), 4)
        assert b"".join(byte for batch in loader for byte in batch) == bytes(range(24))


@pytest.mark.parametrize("make", [DataLoader, stoker.loader])
@pytest.mark.parametrize("preset", ["auto", slow("windows_safe")])
def test_a_change_between_epochs_reaches_the_workers(make, preset):
    with make(dataset := Scaled(), 4, preset=preset) as loader:
        assert values(loader) == [*range(24)]
        dataset.scale = 2
        assert values(loader) == [*range(0, 48, 2)] and loader.settings.num_workers


@needs_fork
@pytest.mark.parametrize(("persistent", "scale"), [({}, 3), ({"persistent_workers": True}, 1)])
def test_forked_workers_see_a_changed_global_unless_they_persist(persistent, scale, monkeypatch):
    with DataLoader(Configured(), 4, num_workers=2, **persistent) as loader:
        assert values(loader) == [*range(24)]
        monkeypatch.setattr(Config, "scale", 3)
        assert values(loader) == [*range(0, 24 * scale, scale)]


@pytest.mark.slow
def test_spawned_workers_stay_and_run_worker_init_fn_on_each_new_copy():
    options = {"num_workers": 2, "worker_init_fn": mark_worker, "multiprocessing_context": "spawn"}
    with DataLoader(dataset := Whereabouts(), 4, **options) as loader:
        first = [*loader]
        dataset.count = 8
        second = [*loader]
    assert len(second) == 2 and [int(batch[2][0]) for batch in second] == [0, 1]
    assert {int(batch[1][0]) for batch in first} == {int(batch[1][0]) for batch in second}


@pytest.mark.slow
def test_a_dataset_that_can_only_be_inherited_restarts_spawned_workers():
    dataset = Holding(multiprocessing.get_context("spawn").Value("i", 1))
    with DataLoader(dataset, 4, num_workers=1, multiprocessing_context="spawn") as loader:
        assert values(loader) == [*range(8)]
        dataset.shared.value, dataset.offset = 2, 1
        assert values(loader) == [*range(1, 17, 2)]


@pytest.mark.slow
def test_persistent_spawned_workers_share_a_datasets_tensors():
    dataset = Holding(torch.ones((), dtype=torch.int64).share_memory_())
    options = {"num_workers": 2, "multiprocessing_context": "spawn", "persistent_workers": True}
    with DataLoader(dataset, 4, **options) as loader:
        assert values(loader) == [*range(8)]
        dataset.shared.fill_(2)
        assert values(loader) == [*range(0, 16, 2)]


def test_a_change_in_mid_epoch_holds_from_the_next_batch():
    dataset, seen = Scaled(32, SLOW), []
    dataset.scale = 1
    for step, batch in enumerate(DataLoader(dataset, 4)):
        seen += batch.tolist()
        if step == 4:
            dataset.scale = 1000
    assert seen == [*range(20), *range(20_000, 32_000, 1000)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("guard", "change", "said"),
    [
        ('if __name__ == "__main__":', "abs", "True"),
        ("if True:", "abs", "False the script has no"),
        ('if __name__ == "__main__":', "lambda index: index", "False"),
    ],
)
@pytest.mark.new_interpreters
def test_a_script_that_worked_still_does_under_spawn(guard, change, said):
    ran = python(write(Path("script.py"), SCRIPT.format(guard=guard, change=change)))
    assert ran.stdout.startswith(said) and ran.stdout.count("\n") == 1, ran.stdout + ran.stderr


@pytest.mark.slow
@pytest.mark.new_interpreters
def test_a_preset_needs_no_hydra():
    script = """
import sys
from stoker import DataLoader
from their_data import Numbers
if __name__ == "__main__":
    loader = DataLoader(Numbers(24, 0.002), 4, preset="windows_safe")
    assert len([*loader]) == 6 and not {"hydra", "lightning", "omegaconf"} & set(sys.modules)
    print(loader.settings.start_method)
"""
    ran = python(write(Path("script.py"), script))
    assert ran.stdout.strip() == "spawn", ran.stderr


@pytest.mark.parametrize("preset", ["single", "notebook"])
def test_a_preset_can_rule_processes_out(preset):
    before = multiprocessing.active_children()
    loader = DataLoader(Numbers(24, SLOW), 4, preset=preset)
    assert values(loader) == [*range(24)] and {*multiprocessing.active_children()} <= {*before}


def test_a_wrong_preset_is_named():
    with pytest.raises(UserError, match="Did you mean windows_safe"):
        DataLoader(range(4), preset="window_safe")
