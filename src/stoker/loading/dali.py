"""An executor that decodes, crops, flips and normalises images with NVIDIA DALI."""

import io
import sys
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import cv2
import numpy as np
import torch
from PIL.JpegImagePlugin import JpegImageFile

from stoker.core.console import say
from stoker.core.errors import UserError, library
from stoker.images.crops import CenterCrop, ModelCrop, PadCrop, RandomResizedCrop, sides_of
from stoker.images.decode import Unreadable
from stoker.images.field import Image
from stoker.images.pixels import Pixels
from stoker.loading.plan import Step
from stoker.loading.pool import WorkerPool
from stoker.samples.batch import Batch, SampleFetcher

_FILTERS = {"bilinear": "INTERP_LINEAR", "bicubic": "INTERP_CUBIC"}
_FILTERS |= {"lanczos": "INTERP_LANCZOS3", "nearest": "INTERP_NN"}


class DaliEngine:
    """The executor of `loader=dali`, which makes the plan's batches with a DALI pipeline.

    It runs only on Linux, and supports only the built-in crops of 8-bit RGB images.

    Args:
        loaders: The worker pool whose splits and settings the pipeline uses.

    Example:
        >>> stoker.run("data=image_folder", "data.root=photos", "loader=dali")
    """

    def __init__(self, loaders: WorkerPool) -> None:
        if sys.platform != "linux":
            raise UserError("DALI runs only on Linux. Pass loader=auto, which works on every OS.")
        if not isinstance(image := next(iter(loaders.splits.values())).fields.get("image"), Image):
            raise UserError("loader=dali is for training on images. Pass loader=auto.")
        if image.views > 1 or image.pixels.levels.full_depth:
            raise UserError("DALI makes only one view of an image, in 8-bit RGB. Pass loader=auto.")
        for crop in (image.augment.train, image.augment.val):
            if type(crop) not in (CenterCrop, ModelCrop, PadCrop, RandomResizedCrop):
                raise UserError(
                    f"DALI cannot do the augmentation {type(crop).__name__}. Pass "
                    "augment=imagenet, cifar or none, or else loader=auto."
                )
        self.dali = library("nvidia.dali", "dali")
        self.splits, self.settings, self.inputs = loaders.splits, loaders.settings, image.inputs
        self.augment: Any = image.augment
        self.batch_size = loaders.request.batch_size
        self.on_gpu = loaders.context.device.type == "cuda"
        say("loader", f"DALI {self.dali.__version__}, on the {'GPU' if self.on_gpu else 'CPU'}")

    def run(
        self, split: str, steps: Iterator[Step], worker_seed: int | None = None
    ) -> Generator[Any, None, None]:
        fields, fed = dict(self.splits[split].fields), deque[Step]()
        image: Any = fields.pop("image")
        fetch_others = SampleFetcher(fields)
        if (first := next(steps, None)) is None:
            return

        def files() -> Iterator[list[np.ndarray]]:
            for step in chain([first], steps):
                fed.append(step)
                yield [_encoded(image.pixels, row) for row in image.source_rows(step.rows)]

        pipeline = self._pipeline(files(), split == "train", first.seed % 2**31)
        with suppress(StopIteration):
            while True:
                [images], (rows, seed, _) = pipeline.run(), fed.popleft()
                pixels = torch.from_dlpack(images.as_tensor()).clone()  # DALI reuses its buffer.
                batch = Batch(image=pixels, **fetch_others(rows, seed))
                batch.seed = seed
                yield batch

    def explain(self, error: BaseException) -> None:
        """Do nothing, because DALI's errors are already complete."""

    def close(self) -> None:
        """Do nothing, because each pipeline ends with its pass."""

    def _pipeline(self, files: Iterator[list[np.ndarray]], train: bool, seed: int) -> Any:
        fn, crop = self.dali.fn, self.augment.train if train else self.augment.val
        pipeline = self.dali.Pipeline(
            # A plan's last batch may be larger, because it absorbs left-over samples.
            2 * self.batch_size,
            max(1, self.settings.num_workers),
            torch.cuda.current_device() if self.on_gpu else None,
            seed,
            prefetch_queue_depth=self.settings.prefetch_factor or 1,
        )
        with pipeline:
            encoded = fn.external_source(files, dtype=self.dali.types.UINT8)
            images = fn.decoders.image(encoded, device="mixed" if self.on_gpu else "cpu")
            size, place = [*sides_of(crop.size)], {}
            if isinstance(crop, RandomResizedCrop):
                shape = {
                    "random_area": sorted(crop.scale),
                    "random_aspect_ratio": [r * size[1] / size[0] for r in sorted(crop.ratio)],
                }
                images = fn.random_resized_crop(images, size=size, **shape)
            elif isinstance(crop, ModelCrop):
                sides = [round(side / (crop.share or 1)) for side in size]
                mode = "stretch" if self.inputs.squash else "not_smaller"
                kind = getattr(self.dali.types, _FILTERS[self.inputs.interpolation])
                images = fn.resize(images, interp_type=kind, size=sides, mode=mode)
                images = fn.crop(images, crop=size, out_of_bounds_policy="pad", fill_values=0)
            else:
                sides = [round(side / getattr(crop, "share", 1)) for side in size]
                images = fn.crop(fn.resize(images, size=sides, mode="not_smaller"), crop=size)
            if isinstance(crop, PadCrop) and crop.padding:
                padded = [side + 2 * crop.padding for side in size]
                images = fn.crop(images, crop=padded, out_of_bounds_policy="pad", fill_values=0)
                place = {f"crop_pos_{axis}": fn.random.uniform(range=(0, 1)) for axis in "xy"}
            if train and (jitter := self.augment.color_jitter):
                kinds = ("brightness", "contrast", "saturation")
                factors = {k: fn.random.uniform(range=(1 - jitter, 1 + jitter)) for k in kinds}
                images = fn.color_twist(images, **factors)
            if self.inputs.bgr:
                colours = {"image_type": self.dali.types.RGB, "output_type": self.dali.types.BGR}
                images = fn.color_space_conversion(images, **colours)
            images = fn.crop_mirror_normalize(
                images,
                crop=size,
                mirror=fn.random.coin_flip(probability=crop.flip),
                mean=[255 * value for value in self.inputs.mean],
                std=[255 * value for value in self.inputs.std],
                **place,
            )
            pipeline.set_outputs(images)
        return pipeline


def _encoded(pixels: Pixels, row: int) -> np.ndarray:
    """Return an image as encoded bytes for DALI.

    An ordinary JPEG is passed on unchanged. DALI misreads or refuses many other files, so those are
    decoded here and passed as BMP.
    """
    with suppress(OSError, SyntaxError, Unreadable):
        data = b"" if pixels.source.holds_pixels else pixels.source.encoded(row)
        with JpegImageFile(io.BytesIO(data)) as image:
            fits = image.width * image.height <= pixels.max_megapixels * 1e6
            fits = fits and pixels.store_format == "raw"
            if fits and image.mode in ("RGB", "L") and data.endswith(b"\xff\xd9"):
                return np.frombuffer(data, np.uint8)
    return cv2.imencode(".bmp", pixels[row][..., ::-1])[1]
