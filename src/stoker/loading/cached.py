"""`stoker.cached`, which computes each sample of a Dataset once and stores it in a file."""

import os
import pickle
import random
import time
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from stoker.cache.cache import Cache, Key
from stoker.core.console import progress_bar, tell
from stoker.core.errors import UserError
from stoker.core.hashing import digest_of
from stoker.core.spawning import private_copy
from stoker.images.compile import (
    compile,
    form_of,
    in_form,
    is_library_transform,
    pixels_of,
    tell_python_steps,
)
from stoker.images.compiled.calls import ImagePointers, Output, Program
from stoker.images.compiled.instructions import Draw, Filter, Style
from stoker.images.rules import Form, Rule, program_of
from stoker.loading.compiled_datasets import (
    gives_image_and_target,
    innermost,
    is_torchvisions,
    with_leaves,
    with_transform,
)
from stoker.loading.known_datasets import (
    CachedDataset,
    Packer,
    outline,
    spread_over,
    verified_version,
)
from stoker.loading.loader import AUTO, DataLoader
from stoker.loading.sample_transforms import (
    Transform,
    for_whole_samples,
    has_only_an_image,
    image_key,
    parts_of,
    with_parts,
)
from stoker.loading.worker import (
    albumentations_in,
    global_states,
    reachable_from,
    seed_transforms,
    seeded_globals,
)

_BUILD_BATCH = 16
# A build that takes fewer seconds than this would end before spawned workers had started.
_WORTH_WORKERS_S = 5


def cached(
    dataset: Any,
    transform: Transform | None = None,
    *,
    key: str | int | None = None,
    store_size: int | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    num_workers: int | None = None,
) -> CachedDataset:
    """Compute each sample of a Dataset once, and return a Dataset that reads them from a cache.

    The cache is kept between runs if Stoker can detect changes to the data, as it can for
    torchvision's `ImageFolder`, or if you pass a `key`. Otherwise the cache lasts for this run.

    Args:
        dataset: A map-style Dataset that uses no random numbers. For torchvision's folder, CIFAR
            and MNIST classes, the Dataset's transform is left out of the cache and is applied on
            every read.
        transform: A transform that is applied on every read, so random augmentation goes here. A
            function or a torchvision v2 transform receives the whole sample. An albumentations
            transform receives the image, masks and boxes, and a torchvision v1 transform only the
            image. A transform from these libraries is compiled, and a fixed `Resize` at its start
            is applied before the image is stored.
        key: Your name for this version of the data. Change it when the data or its code changes.
        store_size: If set, each image is reduced until its shorter side has this many pixels before
            it is stored.
        cache_dir: The cache folder. The default is `$STOKER_CACHE`, or the user's cache folder.
        num_workers: The number of processes that build the cache. By default it is chosen
            automatically for torchvision's own Datasets, and is 0 for other classes.

    Returns:
        A Dataset of the same length, which also has the original's attributes, such as `classes`.

    Example:
        >>> dataset = stoker.cached(ImageFolder("photos/train", transform), store_size=256)
    """
    is_map = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not is_map or isinstance(dataset, IterableDataset) or not len(dataset):
        raise UserError(
            f"A {type(dataset).__name__} cannot be cached, because it is empty or cannot be "
            "indexed. Pass a Dataset that has __len__, __getitem__ and at least one sample."
        )
    original, name, count, packer = dataset, type(dataset).__name__, len(dataset), Packer()
    leaves = [*innermost(dataset)]
    image_only = transform is None and all(map(gives_image_and_target, leaves))
    if image_only := image_only and len({id(leaf.transform) for leaf in leaves}) == 1:
        transform = leaves[0].transform
        dataset = with_leaves(dataset, lambda leaf: with_transform(leaf, None))
    # This process reads only a copy, so workers that are forked later inherit no open file.
    reader, rows = _Reader(private_copy(dataset), packer), spread_over(count)
    started = time.perf_counter()
    fresh = reader.spot_check(rows)
    is_long = (time.perf_counter() - started) / 2 * count / len(rows) > _WORTH_WORKERS_S
    examples = [*map(packer.unpack, fresh)]
    for_whole_samples(transform, examples, image_only)
    resize = _leading_resize(transform, examples)
    reader.reduce = reduce = _reduction(resize, store_size, examples)
    if reduce:
        fresh = [packer.pack(reduce(example)) for example in examples]
    if num_workers is None:
        num_workers = AUTO if all(map(is_torchvisions, innermost(dataset))) else 0

    notes: dict[str, Any] = {}

    def every_sample() -> Iterator[np.ndarray]:
        options: dict[str, Any] = {"num_workers": 0, "pin_memory": False, "seed": 0}
        if num_workers is not AUTO or is_long:
            options |= {"num_workers": num_workers, "preset": "auto"}
        source, forms = _Reader(dataset, packer, reduce) if num_workers else reader, set[Any]()
        loader = DataLoader[Any](source, _BUILD_BATCH, collate_fn=list, **options)
        with loader, progress_bar(f"caching {name}", count) as bar:
            for samples in loader:
                forms.update(form for _, form in samples)
                yield from (packed for packed, _ in samples)
                bar.update(len(samples))
        notes["forms"] = [form and [form.container, form.channels] for form in forms]

    size = count * sum(map(len, fresh)) // len(fresh)
    cache = Cache("disk", cache_dir)
    # The spot-checked samples tell apart two splits that have the same class and length.
    place = outline(dataset), digest_of(*fresh)
    verified = verified_version(dataset)
    if (version := None if verified is None and key is None else (verified, key)) is None:
        tell("cache", f"{name} is cached for this run only. To keep the cache, give it a key.")
    else:
        until = "its files or transforms change" if verified else f"the key {key!r} changes"
        tell("cache", f"{name} is cached in {cache.folder} until {until}.")
    entry = cache.open(
        Key("samples", (place, repr(resize), store_size), version), every_sample, size, notes
    )
    # The spot check read these samples in another order, and perhaps in another process.
    reader.refuse_if_different(rows, fresh, [entry[row] for row in rows])
    result = CachedDataset(original, entry, packer, image_only, resize)
    result.transform = transform
    if is_library_transform(transform) and (form := form_of(_image_in(examples[0]))):
        tell_python_steps(compile(transform).python_steps(form))
    return result


def _image_in(sample: Any) -> Any:
    return parts_of(sample).get(image_key(sample, required=False))


def _leading_resize(transform: Any, examples: list[Any]) -> Any:
    """Return the transform's first step, if that is a fixed resize that shrinks the images."""
    if not is_library_transform(transform) or not all(map(has_only_an_image, examples)):
        return None
    compiled, images = compile(transform), [*map(_image_in, examples)]
    first = compiled.steps and compiled.chance == 1 and compile(compiled.steps[0])
    whole = first and first.whole(form_of(images[0]))
    if not whole or whole.is_random or whole.rule.children[0].draw != Draw.RESIZE:
        return None
    shapes = np.array([pixels_of(image).shape[:2] for image in images])
    sizes = whole.program.draw(ImagePointers.of_shapes(shapes), 0).sizes
    # The resize still runs on every read, so resizing a second time must change nothing.
    is_settled = (whole.program.draw(ImagePointers.of_shapes(sizes), 0).sizes == sizes).all()
    return compiled.steps[0] if is_settled and sizes.prod(1).sum() <= shapes.prod(1).sum() else None


def _reduction(resize: Any, store_size: int | None, examples: list[Any]) -> Transform | None:
    """Return the function that makes a sample's image smaller before it is stored."""
    if resize is not None:
        return for_whole_samples(compile(resize), ())
    if store_size is None:
        return None
    if not isinstance(store_size, int) or store_size < 1:
        raise UserError(f"store_size={store_size!r} is not a number of pixels. Give 1 or more.")
    if not all(map(has_only_an_image, examples)):
        raise UserError(
            "store_size needs samples that have one 8-bit image, and no masks or boxes. Leave it "
            "out, and resize the samples inside the Dataset."
        )
    return partial(_reduced, store_size)


def _reduced(store_size: int, sample: Any) -> Any:
    image = _image_in(sample)
    if (form := form_of(image)) is None or min(
        (pixels := pixels_of(image)).shape[:2]
    ) <= store_size:
        return sample
    drawn = _reducing(store_size).draw(ImagePointers.of_arrays([pixels]), 0)
    return with_parts(sample, {image_key(sample): in_form(drawn.each(Output())[0], form)})


@lru_cache
def _reducing(side: int) -> Program:
    options: dict[str, Any] = {"style": Style.COVER, "kind": Filter.ANTIALIASED_LINEAR}
    return program_of(Rule(Draw.RESIZE, height=side, width=side, is_precise=True, **options))


class _Reader(Dataset):
    """A Dataset of packed samples. It raises an error if the wrapped Dataset is random."""

    def __init__(self, dataset: Any, packer: Packer, reduce: Transform | None = None) -> None:
        self.dataset, self.packer, self.reduce = dataset, packer, reduce

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitems__(self, rows: list[int]) -> list[tuple[np.ndarray, Form | None]]:
        """Return each packed sample, with the format of its image if the kernel can read that."""
        samples = self._checked(rows)
        return [*zip(samples, self._forms, strict=True)]

    def _checked(self, rows: list[int]) -> list[np.ndarray]:
        samples, drawn = self._read(rows, seed=0)
        if drawn:
            # A Dataset that seeds a generator from the index is not random. It leaves the generator
            # in the same state after both reads.
            again, drawn_again = self._read(rows, seed=1)
            self.refuse_if_different(rows, samples, again)
            if any(drawn_again.get(place, state) != state for place, state in drawn.items()):
                raise self._has_random_step("draws random numbers as it is read")
        return samples

    def spot_check(self, rows: list[int]) -> list[np.ndarray]:
        """Return these samples, after checking that a second read returns the same values."""
        samples = self._checked(rows)
        transforms = albumentations_in(self.dataset)
        seed_transforms(transforms, 1)
        self.refuse_if_different(rows, samples, self._read(rows, seed=1)[0])
        # albumentations uses a random number even for a step that always applies, so the steps'
        # probabilities are checked in place of the generator's state.
        if sometimes := [step for step in _steps_of(transforms) if 0 < step.p < 1]:
            raise self._has_random_step(f"applies {type(sometimes[0]).__name__} at random")
        return samples

    def refuse_if_different(
        self, rows: list[int], first: list[np.ndarray], second: list[np.ndarray]
    ) -> None:
        for row, one, other in zip(rows, first, second, strict=True):
            if not np.array_equal(one, other):
                raise self._has_random_step(f"gives two different answers for item {row}")

    def _read(self, rows: list[int], seed: int) -> tuple[list[np.ndarray], dict[int, bytes]]:
        """Return the samples, and the new state of each generator that reading them changed."""
        with seeded_globals(seed):
            before, self._forms = self._generator_states(), list[Form | None]()
            samples = [self._packed(row) for row in rows]
            states = enumerate(zip(before, self._generator_states(), strict=True))
        return samples, {place: after for place, (earlier, after) in states if after != earlier}

    def _packed(self, row: int) -> np.ndarray:
        try:
            sample = self.dataset[row]
            sample = self.reduce(sample) if self.reduce else sample
            self._forms.append(form_of(_image_in(sample)) if has_only_an_image(sample) else None)
            return self.packer.pack(sample)
        except Exception as error:
            error.add_note(f"This happened while caching item {row}")
            raise

    def _generator_states(self) -> list[bytes]:
        if not hasattr(self, "_generators"):
            kinds = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
            self._generators = reachable_from(self.dataset, kinds)
        return [*global_states(), *map(_state_of, self._generators)]

    def _has_random_step(self, evidence: str) -> UserError:
        return UserError(
            f"{type(self.dataset).__name__} {evidence}, so it has random augmentation inside, "
            "which a cache would freeze. Remove the augmentation from the Dataset, and pass it to "
            "stoker.cached as `transform`."
        )


def _state_of(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    # The operating system's generator has no state.
    return b"" if isinstance(generator, random.SystemRandom) else pickle.dumps(generator)


def _steps_of(transforms: list[Any]) -> Iterator[Any]:
    for transform in transforms:
        yield transform
        yield from _steps_of(getattr(transform, "transforms", []))
