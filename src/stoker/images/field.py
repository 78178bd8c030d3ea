"""The `Image` field, whose images are decoded once and augmented a whole batch at a time."""

import copy
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, Literal, NamedTuple, Self, cast

import numpy as np
import torch

from stoker.cache.cache import Cache
from stoker.cache.entries import Entry
from stoker.core import buffers
from stoker.core.console import say
from stoker.core.errors import UserError, some_of
from stoker.core.host import Host
from stoker.core.parallel import stage
from stoker.core.paths import absolute
from stoker.images.augment import Augment, Transform, draw_for, named_augment
from stoker.images.compile import is_library_transform
from stoker.images.compiled.calls import DifferentSizes, Drawn, ImagePointers, Output, Program
from stoker.images.compiled.machine_code import kernel
from stoker.images.crops import SMALL, CenterCrop, Crop, ModelCrop, Resize, Size, sides_of
from stoker.images.depth import Channels, PixelFormat, TypedRange
from stoker.images.device import ModelInputs, denormalize, normalize
from stoker.images.held import HeldImages, why_not_held
from stoker.images.libraries import Library, different_sizes, from_compose
from stoker.images.pixels import MAX_MEGAPIXELS, Pixels, StoreFormat, usual_store_size
from stoker.images.rules import NOTHING
from stoker.images.sources import Files, InMemory, Source
from stoker.images.spatial import one_by_one
from stoker.images.survey import ImageStats
from stoker.images.torch_executor import run_each
from stoker.samples.field import Batched, DeviceStep, Field, StoredValues, Views, Workload

_BYTES = Output()


class _Work(NamedTuple):
    """The transform and its compiled programs, which are built once and used for every batch."""

    transform: Transform
    # The loader's program without and with colour jitter, or None if a step runs in Python.
    programs: tuple[Program, Program] | None
    has_own_boxes: bool


class Image(Field):
    """A field of images, which are decoded once and then augmented a whole batch at a time.

    A batch is a normalised `float32` tensor of shape (N, C, H, W).

    Args:
        files: For each sample, a path, encoded bytes, a PIL image or an array.
        size: The side of the images in a batch, or their height and width.
        augment: The training augmentation: a name such as "imagenet", an `Augment`, or a `Compose`.
        inputs: The normalisation that the network expects. The default is ImageNet's.
        views: The number of separately augmented copies of each image. With more than one view, a
            batch is a list of tensors.
        channels: The number of channels that the network receives, or "auto" to use the number that
            most images have.
        pixel_range: The pixel values of black and white in images of more than 8 bits. "auto" uses
            the lowest and highest values in the training images.
        store_size: The shorter side that photos are reduced to in the cache. "auto" is 8/7 of
            `size`, and None keeps every pixel.
        store_format: "raw", or "jpeg" for a cache of about a ninth of the size.
        max_megapixels: The size above which an image is refused as unreadable.

    Example:
        >>> fields.Image(["cat/1.jpg", "dog/1.jpg"], size=224, augment="imagenet")
    """

    draws = False

    def __init__(
        self,
        files: Iterable[Any] | Source,
        size: Size = 224,
        augment: Augment | str = "none",
        inputs: ModelInputs | None = None,
        views: int = 1,
        channels: Channels = 3,
        pixel_range: TypedRange = "auto",
        store_size: int | Literal["auto"] | None = "auto",
        store_format: StoreFormat = "raw",
        max_megapixels: float = MAX_MEGAPIXELS,
    ) -> None:
        if channels != "auto" and (not isinstance(channels, int) or channels < 1):
            raise UserError(f"Image is given channels={channels!r}. Give auto, or 1 or more.")
        # These arguments decide the pixel format. None means that a checkpoint or the training
        # split has already decided it.
        self.asked: tuple[TypedRange, Channels] | None = pixel_range, channels
        self.takes_only_bytes = store_format == "jpeg"
        if not isinstance(views, int) or views < 1:
            raise UserError(f"Image is given views={views!r}. Give a whole number, 1 or more.")
        self.views = views
        source = files if isinstance(files, Source) else _source_of(list(files))
        super().__init__(range(len(source)))
        store_size = usual_store_size(size) if store_size == "auto" else store_size
        self.pixels = Pixels(source, store_size, max_megapixels, store_format=store_format)
        self.size, self.inputs = size, inputs or ModelInputs()
        self.area = math.prod(sides_of(size))
        self.augment = Augment(ModelCrop(size), ModelCrop(size))
        chosen = self.with_augment(augment)
        self.augment, self.inputs = chosen.augment, chosen.inputs

    def __getstate__(self) -> dict[str, Any]:
        # A copy may get other settings, so it must build its own programs.
        return {name: value for name, value in vars(self).items() if name != "_works"}

    def from_inputs(self, items: Any) -> Self:
        field = copy.copy(self)
        field.pixels = replace(self.pixels, source=InMemory(items), entry=None)
        field.sources, field.rows, field.is_stored = range(len(field.pixels.source)), None, True
        return field

    def cached(self) -> Entry | None:
        return self.pixels.entry

    def for_checkpoint(self) -> dict[str, Any]:
        pixels = self.pixels
        stored = {"store_size": pixels.store_size, "store_format": pixels.store_format}
        size = self.size if isinstance(self.size, int) else [*self.size]
        known = {"kind": "images", "image_size": size, **stored}
        return known | pixels.levels.for_checkpoint() | asdict(self.inputs)

    def read_like(self, known: Mapping[str, Any]) -> Self:
        if "image_size" not in known:
            return self
        changed = copy.copy(self)
        changed.asked, changed.pixels.levels = None, PixelFormat.of_model(dict(known))
        return changed

    def show(self, batch: Any, name: str) -> np.ndarray:  # type: ignore[override]
        images = batch[name][0] if self.views > 1 else batch[name]
        return denormalize(images.float(), self.inputs)

    def for_export(self, inputs: Mapping[str, torch.Tensor]) -> tuple[str, dict[str, Any]]:
        """Describe the preprocessing. An unknown transform is treated as a resize and a crop."""
        crop, levels = self.transform, self.pixels.levels
        mean, std = self.inputs.scales(levels.channels)
        settings = levels.for_checkpoint() | {"mean": mean, "std": std, "bgr": self.inputs.bgr}
        settings |= {"store_size": self.pixels.store_size, "store_format": self.pixels.store_format}
        height, width = inputs["image"].shape[-2:]
        settings |= {"size": height if height == width else [height, width]}
        settings |= {"share": getattr(crop, "share", 1.0)}
        settings["crops_first"] = isinstance(crop, Crop) and not isinstance(crop, ModelCrop)
        usual: dict[str, Any] = {"squash": isinstance(crop, Resize), "rounds_down": False}
        usual["interpolation"] = getattr(crop, "interpolation", "bilinear")
        of_crop = {k: getattr(getattr(crop, "inputs", None), k, v) for k, v in usual.items()}
        return "images", settings | of_crop

    def model_facts(self) -> dict[str, Any]:
        channels = self.pixels.levels.channels
        return {} if channels == 3 else {"in_channels": channels}

    def upright_shape(self, row: int) -> tuple[int, int]:
        """Return the height and width of a sample's original image, after EXIF rotation."""
        height, width, turn = self.pixels.source.frame(self.source_rows(row), self.pixels.levels)
        return (width, height) if turn > 4 else (height, width)

    def for_training(self, training: bool) -> Self:
        changed = super().for_training(training)
        if self.pixels.levels.full_depth and not changed.transform.rule():
            name = some_of(cast(Library, changed.transform).python_steps())
            if self.pixels.levels.channels != 3:
                raise UserError(
                    f"The step {name} runs in Python, where images must have three channels. "
                    "Remove it from `augment`, or pass data.channels=3."
                )
            if training:
                say("pixels", f"{name} takes uint8, so the images are reduced to 256 levels")
        return changed

    def workload(self, batch_size: int, host: Host) -> Workload:
        pixels = self.pixels
        if pixels.levels.full_depth:
            floats = batch_size * pixels.levels.channels * self.area * self.views
            return Workload(self.suits_threads, 4 * floats)
        is_small = max(*sides_of(self.size), pixels.store_size or math.inf) <= SMALL
        is_in_ram = pixels.is_all_raw and bool(
            pixels.entry and pixels.entry.nbytes < host.spare_ram
        )
        decodes = pixels.entry is None or pixels.store_format != "raw"
        runs_python = decodes or not self.transform.rule()
        return Workload(
            self.suits_threads,
            batch_size * 3 * self.area * self.views,
            small_batches=is_small and is_in_ram and isinstance(self.augment.train, Crop),
            holds_gil=self.area <= SMALL**2 and runs_python and self.training,
            makes_floats=host.accelerator == "cpu",
        )

    def with_augment(self, augment: Augment | str) -> Self:
        changed = copy.copy(self)
        if is_library_transform(augment):
            transform, changed.inputs = from_compose(augment, self.inputs)
            augment = Augment(transform, ModelCrop(self.size))
        chosen = named_augment(augment, self.size) if isinstance(augment, str) else augment
        changed.augment = (
            chosen.for_model(changed.inputs) if isinstance(chosen, Augment) else chosen
        )
        return changed

    @property
    def transform(self) -> Transform:
        """The part of the augmentation that runs in the loader, not on the device."""
        crop = self.augment.in_loader(self.training)
        # The resampling filters of `ModelCrop` work only on uint8 images.
        if type(crop) is ModelCrop and self.pixels.levels.full_depth:
            return CenterCrop(crop.size, crop.flip, min(1, crop.share or crop.default_share))
        return crop

    @property
    def suits_threads(self) -> bool:  # type: ignore[override]
        return self.transform.suits_threads

    def read(self, source: int) -> np.ndarray:
        return self.pixels[source]

    def batch(self, values: StoredValues, rng: np.random.Generator) -> Batched:
        return self.batch_with(values, ())[0]

    def batch_with(self, values: StoredValues, followers: Sequence[Any]) -> Sequence[Batched]:
        """Return the batch of these images, followed by the batch of each mask or box field."""
        if self.training and (followers or self.views > 1):
            self._refuse_steps_for_lone_images(bool(followers))
        has_boxes = bool(followers) and any(each.field.is_boxes for each in followers)
        work = vars(self).setdefault("_works", {}).get(has_boxes) or self._work(has_boxes)
        prepares = values.may_prepare and self._can_prepare_in_loader
        with stage("augment"):
            views = [
                self._view(work, values.rows, followers, values.seed + number, prepares)
                for number in range(self.views)
            ]
        return [*map(Views, zip(*views, strict=True))] if views[1:] else views[0]

    def prepare(self, batch: Any, name: str, step: DeviceStep) -> Any:
        """Apply any crop and colour jitter that the loader left, normalise, and then mix."""
        views, augment = batch[name] if self.views > 1 else [batch[name]], self.augment
        is_normalised = step.is_prepared and views[0].is_floating_point()
        is_normalised |= step.train and augment.train.gives_floats
        is_normalised &= not self.pixels.levels.full_depth
        changes = step.train and augment.has_device_part and not is_normalised
        mixes = augment.mixing if step.train else None
        if is_normalised and not mixes:
            return batch
        if (
            mixes
            and (augment.mixup or augment.cutmix)
            and (name != "image" or "label" not in batch)
        ):
            raise UserError(
                "MixUp and CutMix need a single image field named `image` and a field named "
                f"`label`, but this image field is `{name}`. Set both to 0, or rename the fields."
            )
        first_seed, prepared, finished = (
            step.seed() if changes or mixes else None,
            copy.copy(batch),
            Views(),
        )
        for number, images in enumerate(views):
            seed = None if first_seed is None else first_seed + number
            if not is_normalised:
                images = normalize(
                    augment.after_transfer(images, seed) if changes else images, self.inputs
                )
            if mixes:
                labels, features = batch.get("label"), batch.get("features")
                mixed = mixes(images, labels, step.num_classes, seed, features)
                images = mixed.pop("image")
                prepared |= mixed
            finished.append(images)
        prepared[name] = finished if self.views > 1 else finished[0]
        return prepared

    @property
    def _can_prepare_in_loader(self) -> bool:
        return not (self.training and self.augment.on_device) and not self.pixels.levels.full_depth

    def without_mixing(self) -> Self:
        return self.with_augment(replace(self.augment, mixup=0, cutmix=0))

    def why_not_held(self) -> str | None:
        if self.pixels.levels.full_depth:
            return "it holds only 8-bit RGB."
        return "it makes only one view." if self.views > 1 else why_not_held(self.transform)

    def held(self) -> HeldImages:
        rows = self.source_rows(np.arange(len(self)))
        return HeldImages(self.pixels, rows, self.augment, self.transform, self.training)

    def name(self, source_row: int) -> str:
        return self.pixels.source.name(source_row)

    def original(self, source_row: int) -> bytes | np.ndarray:
        """Return the bytes of the image's file, or an array if the source stores pixels."""
        source = self.pixels.source
        if source.holds_pixels:
            return source.read(source_row, None, math.inf)
        return source.encoded(source_row)

    def frames(self, cache: Cache) -> np.ndarray:
        """Return the height, width and EXIF orientation of each sample's file."""
        return np.array(self.of_samples(self.pixels.frames(cache)))

    def store(self, cache: Cache) -> None:
        pixels = self.pixels
        # Splits that list images of one folder share their `pixels`, which are read only once.
        if is_new := pixels.survey is None:
            pixels.take_survey(cache, self.asked[1] if self.asked else pixels.levels)
        assert pixels.survey
        if self.asked:
            own_images = pixels.survey.subset(self.rows)
            pixels.levels = own_images.levels(*self.asked, may_be_deep=not self.takes_only_bytes)
        if pixels.levels.full_depth and self.takes_only_bytes:
            raise UserError(
                "data.store_format=jpeg and loader=dali take only 8-bit RGB, but the network is "
                f"to receive {pixels.levels.channels} bands of 16 bits. Remove those two options, "
                "or train with data.channels=3."
            )
        if is_new:
            pixels.fill_cache(cache)
        # Compile the kernel now, or every worker process would compile it for itself.
        kernel()
        self._digests, self._threads = pixels.survey.digests, cache.threads

    def faults(self, is_thorough: bool) -> dict[int, str]:
        return self.pixels.unreadable(self._threads, is_thorough) if self.pixels.survey else {}

    def account(self, splits: Sequence[Self]) -> list[str] | None:
        surveys = [each.pixels.survey.subset(each.rows) for each in splits if each.pixels.survey]
        if not surveys:
            return None
        return ImageStats(np.concatenate([each.records for each in surveys])).account(
            self.pixels.levels
        )

    def _work(self, has_boxes: bool) -> _Work:
        transform, programs = self.transform, None
        if rule := transform.rule(has_boxes):
            programs = self.augment.program(rule, False), self.augment.program(rule, self.training)
        work = _Work(transform, programs, isinstance(transform, Crop) and transform.has_own_boxes)
        vars(self)["_works"][has_boxes] = work
        return work

    def _view(
        self, work: _Work, rows: np.ndarray, followers: Sequence[Any], seed: int, prepares: bool
    ) -> list[Batched]:
        """Return one augmented view of some images, and the batch of each mask or box field."""
        pixels, transform, levels = self.pixels, work.transform, self.pixels.levels
        output = self.inputs.floats if prepares or transform.gives_floats else _BYTES
        if work.programs is None:
            pixels = replace(pixels, as_bytes=True) if levels.full_depth else pixels
            made, others = one_by_one(cast(Library, transform), pixels, rows, followers, seed)
            images = torch.from_numpy(made.transpose(0, 3, 1, 2))
            if transform.gives_floats:
                # Images of more than 8 bits are always normalised on the device, so undo it here.
                mean, std = 255 * torch.tensor([self.inputs.mean, self.inputs.std])[..., None, None]
                return [images * std + mean if levels.full_depth else images.contiguous(), *others]
            if not prepares:
                return [images, *others]
            jitter = self.augment.program(NOTHING, self.training)
            drawn = jitter.draw(ImagePointers.of(made), seed)
            return [torch.from_numpy(output.as_nchw(drawn.batch(output, buffers.empty))), *others]

        program = work.programs[prepares]

        def draw(images: ImagePointers) -> Drawn:
            return (
                draw_for(program, transform, images, seed)
                if work.has_own_boxes
                else program.draw(images, seed)
            )

        if levels.full_depth:
            deep = [pixels[row] for row in rows]
            drawn = draw(ImagePointers.of_shapes([image.shape[:2] for image in deep]))
            self._require_one_size(drawn, rows)
            images = torch.stack(run_each(deep, drawn.steps, levels.channels))
        else:
            drawn, in_memory = pixels.drawn(rows, draw, self.training)
            try:
                images = torch.from_numpy(output.as_nchw(in_memory.batch(output, buffers.empty)))
            except DifferentSizes:
                self._require_one_size(drawn, rows)
        return [images, *(each.field.apply_geometry(each, drawn) for each in followers)]

    def _require_one_size(self, drawn: Drawn, rows: np.ndarray) -> None:
        sizes = drawn.sizes
        if odd := int((sizes != sizes[0]).any(axis=1).argmax()):
            raise different_sizes(sizes[odd].tolist(), self.name(rows[odd]), sizes[0].tolist())

    def _refuse_steps_for_lone_images(self, has_followers: bool) -> None:
        augment, what = self.augment, "masks or boxes" if has_followers else "several views"
        if augment.mixup or augment.cutmix:
            raise UserError(f"MixUp and CutMix cannot mix {what}. Set both to 0.")
        if augment.on_device and has_followers:
            raise UserError(f"augment.on_device cannot crop {what}. Set it to false.")


def _source_of(items: list[Any]) -> Source:
    if all(isinstance(item, str | os.PathLike) for item in items):
        return Files([str(absolute(os.fspath(path))) for path in items])
    return InMemory(items)
