"""Workers that are left out are chosen, and never change what a script gets."""

import multiprocessing
import os
from pathlib import Path

import pytest
import torch
from their_data import Counting, Lines, Numbers, Scaled, Whereabouts

from stoker import DataLoader, UserError

from fixtures import python, write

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
    loader = DataLoader(Slow({change}), 4)
    assert torch.cat([*loader, *loader]).tolist() == [*range(24)] * 2
    print(loader.settings.num_workers > 0, loader.settings.reasons["num_workers"])
"""


def values(loader):
    return torch.cat([*loader]).tolist()


def test_a_slow_dataset_gets_workers_and_a_quick_one_none():
    with DataLoader(Whereabouts(24, SLOW), 4) as loader:
        processes = {int(batch[1][0]) for batch in loader}
    assert processes - {os.getpid()} and loader.settings.num_workers
    quick = DataLoader(range(24), 4)
    assert values(quick) == [*range(24)] and not quick.settings.num_workers


def test_a_dataset_that_keeps_state_stays_in_the_calling_thread():
    loader = DataLoader(Counting(24, SLOW), 4)
    assert values(loader) + values(loader) == [*range(1, 49)]
    assert "keeps state" in loader.settings.reasons["num_workers"]


def test_an_open_file_is_not_shared():
    Path("bytes").write_bytes(bytes(range(24)))
    with Path("bytes").open("rb") as file:
        loader = DataLoader(Lines(file), 4)
        assert b"".join(byte for batch in loader for byte in batch) == bytes(range(24))
    assert "open file" in loader.settings.reasons["num_workers"]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}], ids=str)
def test_a_change_between_epochs_reaches_the_workers(options):
    dataset = Scaled(24, SLOW)
    with DataLoader(dataset, 4, **options) as loader:
        assert values(loader) == [*range(24)]
        dataset.scale = 2
        assert values(loader) == [*range(0, 48, 2)] and loader.settings.num_workers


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
def test_a_script_that_worked_still_does_under_spawn(guard, change, said):
    ran = python(write(Path("script.py"), SCRIPT.format(guard=guard, change=change)))
    assert ran.stdout.startswith(said) and ran.stdout.count("\n") == 1, ran.stdout + ran.stderr


@pytest.mark.slow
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
