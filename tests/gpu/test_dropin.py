"""`stoker.DataLoader` beside a GPU."""

from dataclasses import dataclass

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import TensorDataset
from transformers import BatchEncoding

import stoker
from stoker import DataLoader

ROWS = list(torch.arange(24.0).view(8, 3, 1))


@dataclass(frozen=True)
class Record:
    rows: torch.Tensor


def encoded(rows):
    return BatchEncoding({"input_ids": torch.stack(rows)})


def on_gpu(rows):
    return torch.stack(rows).cuda()


def test_batches_that_are_already_on_the_gpu_are_given():
    whole = torch.stack(ROWS)
    assert torch.equal(
        torch.cat([x for [x] in DataLoader(TensorDataset(whole.cuda()), 4)]).cpu(), whole
    )
    for dataset in (ROWS, stoker.cached(ROWS)):
        for device in (None, "cuda"):
            loader = DataLoader(dataset, 4, collate_fn=on_gpu, device=device)
            assert torch.equal(torch.cat([*loader]).cpu(), whole)


def test_device_moves_any_kind_of_batch():
    def first(collate):
        return next(iter(DataLoader(ROWS, 4, collate_fn=collate, device="cuda", pin_memory=True)))

    assert first(encoded)["input_ids"].is_cuda
    assert first(lambda rows: Record(torch.stack(rows))).rows.is_cuda
    packed = first(pack_sequence)
    assert packed.data.is_cuda and packed.batch_sizes.is_cpu


def test_an_unknown_dataset_is_pinned_only_when_asked():
    def is_pinned(dataset, **options):
        with DataLoader(dataset, 4, collate_fn=encoded, **options) as loader:
            return next(iter(loader))["input_ids"].is_pinned()

    assert not is_pinned(ROWS)
    assert is_pinned(ROWS, pin_memory=True) and is_pinned(ROWS, preset="single")
    assert is_pinned(stoker.cached(ROWS)) and not is_pinned(stoker.cached(ROWS), pin_memory=False)


@pytest.mark.parametrize("augment", ["imagenet", "none"])
def test_image_loader_pins_when_asked(pets, augment):
    options = {"image_size": 16, "augment": augment}
    for pin_memory in (True, "auto"):
        with stoker.image_loader(pets, pin_memory=pin_memory, **options) as loader:
            assert next(iter(loader))["image"].is_pinned() == (pin_memory is True)
