"""`stoker.DataLoader` beside torch's."""

import inspect
import io
import multiprocessing
import pickle
import typing
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from their_data import (
    Broken,
    InBulk,
    Noisy,
    Numbers,
    Pictures,
    Records,
    SlowFirst,
    Stream,
    Whereabouts,
    mark_worker,
    plain,
    seed_worker,
)
from torch.utils import data as torch_data
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, WeightedRandomSampler

import stoker
from stoker import DataLoader, UserError

from fixtures import needs_fork, slow

SAMPLERS = {
    "list": lambda data: [*range(data.count)][::-2],
    "weighted": lambda data: WeightedRandomSampler([1.0] * (data.count or 1), 7),
    "share": lambda data: DistributedSampler(range(data.count), 2, 1),
}
BATCH_SAMPLERS = {
    "ragged": lambda data: [[*range(end)] for end in range(1, data.count, 3)],
    "random": lambda data: BatchSampler(RandomSampler(range(data.count)), 3, False),
}
DATASETS = st.builds(
    lambda kind, count: kind(count),
    st.sampled_from([Numbers, Records, InBulk, Stream]),
    st.integers(1, 11),
)
VALID = {
    "batch_size": st.sampled_from([None, 1, 2, 5]),
    "shuffle": st.booleans(),
    "sampler": st.sampled_from([*SAMPLERS]),
    "batch_sampler": st.sampled_from([*BATCH_SAMPLERS]),
    "collate_fn": st.just(repr),
    "drop_last": st.booleans(),
    "generator": st.integers(0, 3),
}
ATTRIBUTES = ("batch_size", "drop_last", "num_workers", "timeout", "collate_fn", "prefetch_factor")


def made(kind, dataset, drawn):
    options = dict(drawn)
    if "sampler" in options:
        options["sampler"] = SAMPLERS[options["sampler"]](dataset)
    if "batch_sampler" in options:
        options["batch_sampler"] = BATCH_SAMPLERS[options["batch_sampler"]](dataset)
    if "generator" in options:
        options["generator"] = torch.Generator().manual_seed(options["generator"])
    return kind(dataset, **options)


def outcome(kind, dataset, drawn):
    """All that a script could see, up to its first error."""
    torch.manual_seed(5)
    seen = []
    try:
        loader = made(kind, dataset, drawn)
        seen += [getattr(loader, name) for name in ATTRIBUTES]
        seen += [plain(batch) for _ in range(2) for batch in loader]
        seen += [float(torch.rand(())), len(loader)]
    except (ValueError, TypeError, AssertionError) as error:
        seen.append((type(error), str(error).partition(" at 0x")[0]))
    return seen


def test_it_has_torchs_arguments_in_their_order():
    ours, theirs = (
        inspect.signature(kind).parameters for kind in (DataLoader, torch_data.DataLoader)
    )
    assert [*ours] == [*theirs, "augment", "seed", "device", "preset", "compile"]
    assert all(ours[name].kind == theirs[name].kind for name in theirs)
    assert isinstance(DataLoader([1]), torch_data.DataLoader)


@settings(max_examples=400)
@given(DATASETS, st.fixed_dictionaries({}, optional=VALID))
def test_it_gives_torchs_batches_and_errors(dataset, drawn):
    assert outcome(DataLoader, dataset, drawn) == outcome(torch_data.DataLoader, dataset, drawn)


@pytest.mark.slow
@settings(max_examples=150)
@given(
    DATASETS,
    st.fixed_dictionaries(
        {"num_workers": st.sampled_from([1, 2, 0, -1])},
        optional={
            **{name: VALID[name] for name in ("batch_size", "shuffle", "drop_last", "generator")},
            "persistent_workers": st.booleans(),
            "prefetch_factor": st.sampled_from([1, 3]),
            "timeout": st.sampled_from([60, -1]),
        },
    ),
)
def test_it_does_so_with_workers_too(dataset, drawn):
    assert outcome(DataLoader, dataset, drawn) == outcome(torch_data.DataLoader, dataset, drawn)


@given(DATASETS, st.fixed_dictionaries({}, optional=VALID), st.integers(0, 12), st.booleans())
def test_a_state_resumes_at_any_step(dataset, drawn, steps, is_seeded):
    def endless(loader):
        for _ in range(20):
            yield from map(plain, loader)

    drawn |= {"seed": 1} if is_seeded else {}
    try:
        first, second = (made(DataLoader, dataset, drawn) for _ in range(2))
    except ValueError:
        return
    batches = endless(first)
    list(islice(batches, steps))
    file = io.BytesIO()
    torch.save((first.state_dict(), torch.get_rng_state()), file)
    expected = [*islice(batches, 5)]
    state, generator = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    torch.set_rng_state(generator)
    second.load_state_dict(state)
    assert [*islice(endless(second), len(expected))] == expected


def test_a_state_of_other_batches_is_refused():
    with pytest.raises(
        UserError, match="saved with batch_size=8, but the loader now has batch_size=4"
    ):
        DataLoader(Numbers(), 4).load_state_dict(DataLoader(Numbers(), 8).state_dict())


@pytest.mark.parametrize("workers", [2, slow(3)])
def test_random_samples_do_not_depend_on_the_workers(workers):
    def epochs(**options):
        torch.manual_seed(0)
        with DataLoader(Noisy(), 4, True, **options) as loader:
            return [torch.cat([*loader]) for _ in range(2)]

    inline, shared = epochs(num_workers=0), epochs(num_workers=workers)
    assert all(map(torch.equal, inline, shared))
    assert len(torch.cat(inline)[:, 1:].unique()) == 2 * 24 * 3


@pytest.mark.parametrize("context", [None, slow("spawn")])
def test_the_seeds_of_worker_init_fn_give_torchs_draws(context):
    def epochs(kind):
        options = {"num_workers": 2, "multiprocessing_context": context}
        generator = torch.Generator().manual_seed(1)
        loader = kind(Noisy(), 4, True, worker_init_fn=seed_worker, generator=generator, **options)
        return torch.cat([*loader, *loader])

    assert torch.equal(epochs(DataLoader), epochs(torch_data.DataLoader))


def test_a_worker_init_fn_that_sets_no_seed_keeps_batches_independent_of_workers():
    with DataLoader(Noisy(), 4, num_workers=2, worker_init_fn=mark_worker, seed=0) as loader:
        assert torch.equal(torch.cat([*loader]), torch.cat([*DataLoader(Noisy(), 4, seed=0)]))


@pytest.mark.parametrize("suits_threads", [False, True])
def test_batches_overtake_a_slow_one_if_order_is_not_needed(suits_threads):
    dataset = SlowFirst()
    dataset.suits_threads = suits_threads
    with DataLoader(dataset, 4, num_workers=2, in_order=False, timeout=60) as loader:
        batches = iter(loader)
        first = next(batches)
        Path("go").touch()
        assert 0 not in first and sorted(torch.cat([first, *batches]).tolist()) == [*range(24)]


@pytest.mark.parametrize("make", [DataLoader, stoker.loader])
@pytest.mark.parametrize(("workers", "suits_threads"), [(0, False), (2, False), (2, True)])
def test_the_epoch_goes_on_after_a_caught_error(make, workers, suits_threads):
    dataset = Broken(32)
    dataset.suits_threads = suits_threads
    with make(dataset, 4, num_workers=workers) as loader:
        batches = iter(loader)
        before = [*islice(batches, 5)]
        with pytest.raises(KeyError, match="21"):
            next(batches)
        assert torch.cat([*before, *batches]).tolist() == [*range(20), *range(24, 32)]


def test_it_takes_a_type_parameter():
    assert typing.get_origin(DataLoader[int]) is DataLoader


@given(st.integers(1, 9), st.integers(1, 5), st.booleans())
def test_a_tensor_dataset_gives_torchs_batches(count, batch_size, is_subset):
    def batches(kind):
        torch.manual_seed(0)
        tensors = torch_data.TensorDataset(
            torch.rand(2, 3, count).mT.transpose(0, 1), torch.arange(count)
        )
        dataset = torch_data.Subset(tensors, np.arange(count)[::-2]) if is_subset else tensors
        return [
            (plain(batch), batch[0].is_contiguous()) for batch in kind(dataset, batch_size, True)
        ]

    assert batches(DataLoader) == batches(torch_data.DataLoader)


HELD_LOADERS = []


def load_and_return():
    HELD_LOADERS.append(DataLoader(range(16), 4, num_workers=2, persistent_workers=True))
    list(HELD_LOADERS[0])


def load_and_raise():
    for _ in (loader := DataLoader(range(16), 4, num_workers=2)):
        raise ValueError(f"The step of {loader} failed.")


@needs_fork
@pytest.mark.parametrize(("function", "status"), [(load_and_return, 0), (load_and_raise, 1)])
def test_a_child_process_with_a_loader_exits(function, status):
    child = multiprocessing.Process(target=function)
    child.start()
    child.join(60)
    status_in_time = child.exitcode
    child.kill()
    assert status_in_time == status


@pytest.mark.parametrize("context", [None, slow("spawn")])
def test_persistent_workers_start_once_and_know_who_they_are(context):
    options = {"num_workers": 2, "worker_init_fn": mark_worker, "multiprocessing_context": context}
    with DataLoader(Whereabouts(), 4, persistent_workers=True, **options) as loader:
        batches = [*loader, *loader]
    parts = zip(*batches, strict=True)
    _, processes, marks, counts = (set(torch.cat(part).tolist()) for part in parts)
    assert (len(processes), marks, counts) == (2, {0, 1}, {2})


@pytest.mark.parametrize("options", [{"num_workers": 0}, {"num_workers": 1}, {}], ids=str)
def test_a_datasets_error_keeps_its_type(options):
    with DataLoader(Broken(24, 0.001), 4, **options) as loader, pytest.raises(KeyError, match="21"):
        list(loader)


@pytest.mark.parametrize("context", [None, slow("spawn")])
def test_memory_is_used_again_but_never_while_a_view_of_it_is_held(context):
    kept, places = {}, set()
    with DataLoader(Pictures(240), 4, num_workers=2, multiprocessing_context=context) as loader:
        for step, batch in enumerate(loader):
            assert batch["image"][:, 0, 0, 0].tolist() == [*range(4 * step, 4 * step + 4)]
            if step < 30:
                places.add(batch["image"].data_ptr())
            if step == 3 or step >= 40:
                kept[4 * step + 1] = batch["image"][1], batch["mask"].numpy()[1]
    assert len(places) <= 2 * 4
    assert all((part == index).all() for index, parts in kept.items() for part in parts)


@pytest.mark.slow
def test_a_timeout_is_a_runtime_error():
    loader = DataLoader(Numbers(2, 30), num_workers=1, timeout=0.2)
    with loader, pytest.raises(RuntimeError, match=r"timeout=0\.2 seconds"):
        list(loader)


def test_two_loops_at_once_and_a_copy_each_get_every_sample():
    with DataLoader(Numbers(), 4, num_workers=2) as loader:
        together = [*zip(loader, loader, strict=True)]
        with pickle.loads(pickle.dumps(loader)) as copy:
            for batches in (*zip(*together, strict=True), [*copy]):
                assert torch.cat(batches).tolist() == [*range(24)]


@pytest.mark.parametrize("has_lengths", [False, True])
def test_with_one_seed_both_loaders_give_one_order_and_take_each_others_state(has_lengths):
    texts = [" ".join(["word"] * (1 + number % 7)) + f" {number}" for number in range(46)]
    dataset = (
        stoker.Samples(text=stoker.fields.Text(texts, "text_scratch")) if has_lengths else range(46)
    )

    def rows(batches):
        return [(batch["index"] if has_lengths else batch).tolist() for batch in batches]

    makers = (DataLoader, stoker.loader)
    first, second = (make(dataset, 4, shuffle=True, seed=3) for make in makers)
    assert rows([*first, *first]) == rows([*second, *second])
    for one, other in ((first, second), (second, first)):
        batches = iter(one)
        next(batches)
        other.load_state_dict(one.state_dict())
        assert rows(other) == rows(batches)
