"""Each pipeline that `loaders.py` compares, with the settings among which it finds the best.

A function here does its imports and returns `set_up`, which returns the endless batches.
"""

import math
import os
import random
import tarfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import count, repeat
from typing import Any

import cv2
import numpy as np
import torch

from stoker.images.compiled.machine_code import kernel

from workloads import MEAN, STD, Batches, Work

SetUp = Callable[[], Batches]
cv2.setNumThreads(0)


@dataclass(frozen=True)
class Row:
    make: Callable[..., SetUp]
    needs: str = "torch"
    settings: list[dict[str, Any]] = field(default_factory=lambda: [{}])
    build: Callable[[Work], Callable[[], object]] | None = None  # Makes its cache.
    group: str = "Uncached"  # Or what its cache holds: raw pixels are `Cached`.
    jitters: bool = False
    pads: bool = True  # It can do CIFAR's pad-crop.


def endless(loader: Iterable[Any], image_of: Callable[[Any], torch.Tensor]) -> Batches:
    while True:
        yield from map(image_of, loader)


def normalised(images: torch.Tensor) -> torch.Tensor:
    """A batch of NHWC bytes at once. For most peers that beats normalising each sample."""
    scale, shift = _scale_and_shift(images.shape[1])
    floats = images.float()
    return torch.addcmul(shift, floats, scale, out=floats).permute(0, 3, 1, 2)


@cache
def _scale_and_shift(size: int) -> tuple[torch.Tensor, torch.Tensor]:
    mean, std = torch.tensor(MEAN), torch.tensor(STD)
    return (1 / (255 * std)).repeat(size, size, 1), (-mean / std).repeat(size, size, 1)


def stoker(work: Work, *typed: str, as_bytes: bool = False) -> SetUp:
    from stoker.runs.build import make_datamodule
    from stoker.runs.config.compose import compose

    overrides = ["data=image_folder", f"data.train={work.folder}", "data.val_share=0"]
    folder = work.cache if _JPEG in typed else work.cache.parent / "stoker"
    overrides += [f"data.image_size={work.size}", f"data.cache_dir={folder}"]
    overrides += [f"augment={'cifar' if work.small else 'imagenet'}", "trainer=cpu"]
    overrides += [f"augment.color_jitter={work.jitter}", f"loader.batch_size={work.batch_size}"]
    # Each in the layout that its default model takes.
    overrides += ["model=cifar_resnet", f"inputs.channels_last={work.small}"]
    overrides += [f"inputs.mean={list(MEAN)}", f"inputs.std={list(STD)}"]
    cfg = compose([*overrides, *typed])

    def set_up() -> Batches:
        data = make_datamodule(cfg)
        prepare = (lambda batch: batch) if as_bytes else partial(data.prepare_batch, train=True)
        # These are the batches that a Trainer gets: on a CPU, or as bytes on a GPU.
        epochs = (data.training_batches(epoch, may_prepare=not as_bytes) for epoch in count())
        return (prepare(batch)["image"] for epoch in epochs for _, batch in epoch)

    return set_up


def stoker_with_avx2(work: Work) -> SetUp:
    """Each measurement has a process of its own, which has not loaded the image code yet."""
    os.environ |= {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": ""}
    kernel()
    return stoker(work)


def read_rgb(source: str | bytes) -> np.ndarray:
    data = (
        np.fromfile(source, np.uint8)
        if isinstance(source, str)
        else np.frombuffer(source, np.uint8)
    )
    return cv2.imdecode(data, cv2.IMREAD_COLOR_RGB)


class Files(torch.utils.data.Dataset):
    """Decoded by OpenCV, and reduced to the stored size if one is given."""

    def __init__(self, work: Work, store_size: int | None = None) -> None:
        self.samples, self.store_size = work.samples(), store_size

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, item: int) -> tuple[np.ndarray, int]:
        path, label = self.samples[item]
        image = read_rgb(path)
        if (scale := (self.store_size or math.inf) / min(image.shape[:2])) < 1:
            image = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        return image, label


class Raw(torch.utils.data.Dataset):
    """The cache that a careful user would write for themselves: one mapped file of pixels."""

    def __init__(self, work: Work) -> None:
        self.index = np.load(work.cache / "index.npy")
        self.values = np.asarray(np.memmap(work.cache / "values", np.uint8, "c"))

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, item: int) -> tuple[np.ndarray, int]:
        start, height, width, label = self.index[item].tolist()
        return self.values[start : start + height * width * 3].reshape(height, width, 3), label


def build_raw(work: Work) -> Callable[[], None]:
    def build() -> None:
        files, index = Files(work, work.store_size), []
        with open(work.cache / "values", "wb") as file, ThreadPoolExecutor(work.cores) as pool:
            for image, label in pool.map(files.__getitem__, range(len(files))):
                index.append((file.tell(), *image.shape[:2], label))
                file.write(image)
        np.save(work.cache / "index.npy", index)

    return build


class Albumentations(torch.utils.data.Dataset):
    def __init__(self, work: Work, source: Any = None) -> None:
        import albumentations as a

        size = work.size
        crop = (
            [a.Pad(4), a.RandomCrop(size, size)]
            if work.small
            else [a.RandomResizedCrop((size, size))]
        )
        jitter = [a.ColorJitter(*[work.jitter] * 3, hue=0, p=1)] if work.jitter else []
        self.source, self.compose = source, a.Compose([*crop, a.HorizontalFlip(), *jitter])

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, item: int) -> tuple[np.ndarray, int]:
        image, label = self.source[item]
        return self.transform(image), label

    def transform(self, image: np.ndarray) -> np.ndarray:
        return self.compose(image=image)["image"]

    def batch(self, items: list[int]) -> torch.Tensor:
        return normalised(torch.from_numpy(np.stack([self[item][0] for item in items])))


def image_folder(work: Work, late: bool) -> Any:
    from torchvision import datasets, transforms

    crop = transforms.RandomCrop(32, 4) if work.small else transforms.RandomResizedCrop(work.size)
    steps = [crop, transforms.RandomHorizontalFlip()]
    steps += [transforms.ColorJitter(*[work.jitter] * 3)] if work.jitter else []
    steps += [np.array] if late else [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    return datasets.ImageFolder(work.folder, transforms.Compose(steps))


def data_loader(
    work: Work, library: str, start: str | None, late: bool = True, extra: int = 0
) -> SetUp:
    __import__("torchvision" if library == "torchvision" else "albumentations")

    def set_up() -> Batches:
        if library == "torchvision":
            dataset = image_folder(work, late)
        else:
            dataset = Albumentations(work, Raw(work) if library == "raw" else Files(work))
        workers = {"num_workers": work.cores + extra, "persistent_workers": True}
        options = workers | {"multiprocessing_context": start} if start else {}
        loader = torch.utils.data.DataLoader(dataset, work.batch_size, shuffle=True, **options)
        return endless(loader, lambda batch: normalised(batch[0]) if late else batch[0])

    return set_up


def shuffled_batches(samples: int, work: Work) -> Iterator[list[int]]:
    while True:
        order = np.random.permutation(samples).tolist()
        yield from (
            order[at : at + work.batch_size]
            for at in range(0, samples - work.batch_size + 1, work.batch_size)
        )


def torchdata(work: Work, extra: int = 0) -> SetUp:
    import albumentations  # noqa: F401
    from torchdata import nodes

    def set_up() -> Batches:
        dataset = Albumentations(work, Files(work))
        node = nodes.IterableWrapper(shuffled_batches(len(dataset), work))
        workers = work.cores + extra
        mapper = nodes.ParallelMapper(
            node, dataset.batch, workers, method="thread", max_concurrent=workers
        )
        return iter(nodes.Loader(mapper))

    return set_up


def spdl(work: Work, decoder: str) -> SetUp:
    import albumentations  # noqa: F401
    from spdl import io
    from spdl.pipeline import PipelineBuilder
    from torchvision.transforms import RandomResizedCrop

    def frame(path: str) -> Any:
        packets = io.demux_image(path)
        if work.small:
            steps = "format=rgb24,pad=40:40:4:4,crop=32:32:{}:{}".format(
                *np.random.randint(0, 9, 2)
            )
        else:
            shape = torch.empty(0, packets.codec.height, packets.codec.width)
            top, left, height, width = RandomResizedCrop.get_params(
                shape, (0.08, 1), (3 / 4, 4 / 3)
            )
            steps = f"crop={width}:{height}:{left}:{top},scale=224:224:flags=fast_bilinear"
        steps += ",hflip" * (random.random() < 0.5)
        return io.decode_packets(packets, filter_desc=f"{steps},format=rgb24")

    def set_up() -> Batches:
        files = Files(work)

        def by_ffmpeg(items: list[int]) -> torch.Tensor:
            frames = [frame(files.samples[item][0]) for item in items]
            return normalised(io.to_torch(io.convert_frames(frames)))

        make = by_ffmpeg if decoder == "ffmpeg" else Albumentations(work, files).batch
        builder = PipelineBuilder().add_source(shuffled_batches(len(files), work))
        pipeline = (
            builder.pipe(make, concurrency=work.cores).add_sink(3).build(num_threads=work.cores)
        )
        with pipeline.auto_stop():
            yield from pipeline.get_iterator()

    return set_up


def dali(work: Work, raw: bool, antialias: bool = True, extra: int = 0) -> SetUp:
    from nvidia.dali import Pipeline, fn

    def set_up() -> Batches:
        pipeline = Pipeline(work.batch_size, work.cores + extra, None, prefetch_queue_depth=2)
        resize = {"size": [work.size] * 2, "antialias": antialias}
        with pipeline:
            if raw:
                store = Raw(work)
                source = (
                    [store[n][0] for n in rows] for rows in shuffled_batches(len(store), work)
                )
                images = fn.external_source(source, layout="HWC", no_copy=True)
                images = images if work.small else fn.random_resized_crop(images, **resize)
            else:
                paths = [path for path, _ in work.samples()]
                files, _ = fn.readers.file(files=paths, shuffle_after_epoch=True)
                if work.small:
                    images = fn.decoders.image(files)
                else:  # It decodes only the crop.
                    images = fn.resize(fn.decoders.image_random_crop(files), **resize)
            place = {}
            if work.small:
                images = fn.crop(images, crop=[40, 40], out_of_bounds_policy="pad", fill_values=0)
                place = {f"crop_pos_{axis}": fn.random.uniform(range=(0, 1)) for axis in "xy"}
            scaled = {"mean": [255 * v for v in MEAN], "std": [255 * v for v in STD]}
            flip = fn.random.coin_flip()
            pipeline.set_outputs(
                fn.crop_mirror_normalize(
                    images, crop=[work.size] * 2, mirror=flip, **scaled, **place
                )
            )
        return (torch.from_dlpack(pipeline.run()[0].as_tensor()) for _ in repeat(None))

    return set_up


def build_ffcv(work: Work, mode: str = "raw") -> Callable[[], None]:
    from ffcv.fields import IntField, RGBImageField
    from ffcv.writer import DatasetWriter

    fields = {"image": RGBImageField(mode, jpeg_quality=90), "label": IntField()}
    writer = DatasetWriter(str(work.cache / "data.beton"), fields, num_workers=work.cores)
    return lambda: writer.from_indexed_dataset(Files(work, work.store_size))


def ffcv(work: Work, late: bool, workers: int | None = None, os_cache: bool = True) -> SetUp:
    from ffcv import transforms as t
    from ffcv.fields import decoders
    from ffcv.loader import Loader, OrderOption

    def set_up() -> Batches:
        if work.small:
            steps = [decoders.SimpleRGBImageDecoder(), t.RandomTranslate(4)]
        else:
            steps = [decoders.RandomResizedCropRGBImageDecoder((work.size, work.size))]
        scaled = 255 * np.array(MEAN), 255 * np.array(STD)
        steps += [t.RandomHorizontalFlip(), *[t.NormalizeImage(*scaled, np.float32)] * (not late)]
        loader = Loader(
            str(work.cache / "data.beton"),
            work.batch_size,
            workers or work.cores,
            os_cache,
            OrderOption.RANDOM,
            pipelines={
                "image": [*steps, t.ToTensor()],
                "label": [decoders.IntDecoder(), t.ToTensor()],
            },
        )
        return endless(loader, lambda b: normalised(b[0]) if late else b[0].permute(0, 3, 1, 2))

    return set_up


def write_tar(work: Work) -> str:
    with tarfile.open(work.cache / "data.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
        for number, (path, _) in enumerate(work.samples()):
            archive.add(path, f"{number:07}.jpg")
    return str(work.cache / "data.tar")


def build_tbl(work: Work) -> Callable[[], None]:
    """Its cache holds squares, so it is smaller than the others, and has squashed the photos."""
    from turboloader import preprocess_to_tbl

    def build() -> None:
        table = work.cache / "data.tbl"
        preprocess_to_tbl(write_tar(work), table, work.store_size, num_workers=work.cores)
        (work.cache / "data.tar").unlink()

    return build


def turboloader(work: Work, raw: bool, channels_last: bool = False, **options: Any) -> SetUp:
    """It has no pad-crop, so it is left out for CIFAR."""
    import turboloader as t

    def as_tensor(batch: tuple[np.ndarray, Any]) -> torch.Tensor:
        images = torch.from_numpy(np.asarray(batch[0]))
        return images.permute(0, 3, 1, 2) if channels_last else images

    def set_up() -> Batches:
        shared = {"batch_size": work.batch_size, "image_size": work.size, "shuffle": True}
        shared |= {"train_aug": True, "hflip_prob": 0.5, "channels_last": channels_last, **options}
        if raw:
            loader = t.TblRawImageLoader(work.cache / "data.tbl", **shared)
        else:
            shared |= {"output_format": "pytorch", "transform": t.ImageNetNormalize()}
            loader = t.DataLoader(str(work.cache / "data.tar"), num_workers=work.cores, **shared)
        for epoch in count():
            loader.set_epoch(epoch)
            yield from map(as_tensor, loader)

    return set_up


def build_litdata(work: Work) -> Callable[[], None]:
    from litdata.streaming import Cache

    def build() -> None:
        files, chunks = Files(work, work.store_size), Cache(str(work.cache), chunk_bytes="64MB")
        with ThreadPoolExecutor(work.cores) as pool:
            for item, sample in enumerate(pool.map(files.__getitem__, range(len(files)))):
                chunks[item] = sample
        chunks.done()
        chunks.merge()

    return build


def litdata(work: Work, workers: int | None = None) -> SetUp:
    import albumentations  # noqa: F401
    from litdata import StreamingDataLoader, StreamingDataset

    def set_up() -> Batches:
        augment = Albumentations(work).transform
        dataset = StreamingDataset(
            str(work.cache), shuffle=True, transform=lambda pair: (augment(pair[0]), pair[1])
        )
        own = work.cores if workers is None else workers
        loader = StreamingDataLoader(
            dataset, batch_size=work.batch_size, num_workers=own, persistent_workers=own > 0
        )
        return endless(loader, lambda batch: normalised(batch[0]))

    return set_up


def ours(*typed: str, group: str = "Cached") -> Row:
    typed += ("data.cache=none",) if group == "Uncached" else ()
    return Row(lambda work: stoker(work, *typed), "stoker", group=group, jitters=True)


def stock(library: str, start: str | None) -> Row:
    settings = [
        {},
        *[{"late": False}] * (library == "torchvision"),
        *[{"extra": 1}] * (start == "fork"),
    ]
    make = partial(data_loader, library=library, start=start)
    return Row(make, library, settings, jitters=True)


_DALI = [{}, {"antialias": False}, {"antialias": False, "extra": 1}]
_FFCV = [
    {"late": False},
    {"late": True},
    {"late": False, "workers": 1},
    {"late": True, "workers": 1},
]
_TURBO = [
    {"channels_last": last, "prefetch_batches": ahead} for last in (False, True) for ahead in (0, 2)
]
_JPEG = "data.store_format=jpeg"
ROWS = {
    "Stoker": replace(ours(), build=stoker),
    "Stoker, AVX2 alone": Row(stoker_with_avx2, "stoker", group="Cached", jitters=True),
    "Stoker, no workers": ours("loader.num_workers=0"),
    "Stoker, spawned workers": ours("loader.start_method=spawn", "loader.num_workers=2"),
    "FFCV": Row(ffcv, "ffcv", _FFCV, build_ffcv, group="Cached"),
    "TurboLoader, raw cache": Row(
        partial(turboloader, raw=True), "turboloader", _TURBO, build_tbl, "Cached", pads=False
    ),
    "DALI, from raw pixels": Row(
        partial(dali, raw=True), "nvidia.dali", _DALI, build_raw, "Cached"
    ),
    "LitData": Row(litdata, "litdata", [{}, {"workers": 0}], build_litdata, group="Cached"),
    "albumentations, forked, from raw pixels": Row(
        partial(data_loader, library="raw", start="fork"),
        "albumentations",
        [{}, {"extra": 1}],
        build_raw,
        "Cached",
        jitters=True,
    ),
    "Stoker, JPEG cache": replace(
        ours(_JPEG, group="JPEG cache"), build=lambda work: stoker(work, _JPEG)
    ),
    "FFCV, JPEG mode": Row(ffcv, "ffcv", _FFCV, partial(build_ffcv, mode="jpg"), "JPEG cache"),
    "Stoker, no cache": ours("data.store_size=null", group="Uncached"),
    "Stoker, no cache, threads": ours(
        "data.store_size=null", "loader.engine=threads", group="Uncached"
    ),
    "Stoker, no cache, reduced first": ours(group="Uncached"),
    "DALI": Row(partial(dali, raw=False), "nvidia.dali", _DALI),
    "TurboLoader": Row(
        partial(turboloader, raw=False),
        "turboloader",
        [{}, {"prefetch_batches": 0}],
        lambda work: partial(write_tar, work),
        pads=False,
    ),
    "SPDL": Row(spdl, "spdl", [{"decoder": "ffmpeg"}, {"decoder": "albumentations"}]),
    "torchdata": Row(torchdata, "torchdata", [{}, {"extra": 1}]),
    **{
        f"{library}, {how}": stock(library, start)
        for library in ("albumentations", "torchvision")
        for how, start in {"inline": None, "forked": "fork", "spawned": "spawn"}.items()
    },
}
