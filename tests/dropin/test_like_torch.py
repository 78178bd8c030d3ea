"""`stoker.DataLoader` beside torch's."""

import inspect
import io
import pickle
from itertools import islice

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
    Stream,
    Whereabouts,
    mark_worker,
    plain,
)
from torch.utils import data as torch_data
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, WeightedRandomSampler

from stoker import DataLoader, UserError

from fixtures import slow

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
    assert [*ours] == [*theirs, "augment", "seed", "device", "preset"]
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
    with pytest.raises(UserError, match="saved with batch_size=8, and it now has batch_size=4"):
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
def test_workers_start_once_and_know_who_they_are(context):
    options = {"num_workers": 2, "worker_init_fn": mark_worker, "multiprocessing_context": context}
    with DataLoader(Whereabouts(), 4, **options) as loader:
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
