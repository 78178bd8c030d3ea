"""Read images: find them, decode them once into the cache, and return each split's `Samples`."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal

from annotated_types import Gt

from stoker.cache.cache import Cache
from stoker.core.errors import UserError, some_of
from stoker.images.crops import Size
from stoker.images.decode import SUFFIXES, suffix_of
from stoker.images.depth import Channels, TypedRange
from stoker.images.device import ModelInputs
from stoker.images.field import Image
from stoker.images.pixels import MAX_MEGAPIXELS, StoreFormat
from stoker.images.sources import Source
from stoker.loading.context import Context, NewInput
from stoker.readers.images.find import read_new
from stoker.readers.images.listing import Found, Listing, share_one_source
from stoker.readers.layout import Locations
from stoker.readers.manifest import Manifest, no_labels
from stoker.readers.options import TableOptions
from stoker.readers.splits import InputRow, Splits
from stoker.readers.tables.columns import Choice
from stoker.readers.tree import is_table
from stoker.samples.samples import Samples

Reader = Callable[[Locations], Found]


@dataclass(kw_only=True)
class ImageOptions(TableOptions):
    """The `data.*` keys that say where images are, and how they are cached.

    The keys in `conf/data/_splits.yaml` and `conf/data/_table.yaml`, such as `root` and
    `label_column`, are accepted too, as are `cache` and `cache_dir`. The hold-out keys, such as
    `val_share`, are arguments of `hold_out` instead.

    Args:
        image_dir: The folder that the paths in a list of images are relative to. By default, it is
            looked for near the list.
        path_column: The name or index of the column of paths. By default, it is detected.
        image_size: The height and width of the images that the network receives.
        store_size: The length that an image's shorter side is reduced to. "auto" is 8/7 of
            `image_size`, and None keeps the full size.
        store_format: "raw", or "jpeg" for a smaller cache that changes the pixels slightly.
        channels: The channels that the network receives. "auto" follows the training images, and
            gives 3 for greyscale.
        pixel_range: The pixel values for black and white in images of more than 8 bits. "auto"
            takes the range from the training split.
        max_megapixels: The size limit for an image.
        cache_disk_gb: A limit on the cache's size on disk. Images that do not fit are decoded in
            every epoch.
        cache_ram_gb: How much of the cache to keep in RAM.

    Example:
        >>> options = ImageOptions(root="photos", image_size=128, store_format="jpeg")
    """

    image_dir: str | None = None
    path_column: Choice = None
    image_size: Size = 224
    store_size: Size | Literal["auto"] | None = "auto"
    store_format: StoreFormat = "raw"
    channels: Channels = "auto"
    pixel_range: TypedRange = "auto"
    max_megapixels: Annotated[float, Gt(0)] = MAX_MEGAPIXELS
    cache_disk_gb: Annotated[float, Gt(0)] | None = None
    cache_ram_gb: Annotated[float, Gt(0)] | None = None

    def open_cache(self, context: Context) -> Cache:
        return context.cache(self.cache, self.cache_dir, self.cache_disk_gb, self.cache_ram_gb)

    def field(self, files: Iterable[Any] | Source, **settings: Any) -> Image:
        """Return an `Image` field that is read and cached as these keys say."""
        keys = "store_size", "store_format", "max_megapixels", "channels", "pixel_range"
        return Image(
            files, self.image_size, **{key: getattr(self, key) for key in keys}, **settings
        )

    def places(self) -> dict[str, str | None]:
        return super().places() | {"image_dir": self.image_dir}


def read_images(
    reader: Reader, options: ImageOptions, inputs: ModelInputs, context: Context
) -> Splits:
    """Find a dataset's images and labels, and decode the images into the cache.

    Args:
        reader: A function that finds the images, such as `read_folders` or `read_lists`.
        options: Where the images are, and how they are cached.
        inputs: What the network expects of its images, such as their normalisation.
        context: The run's context. If it has new input for a trained model, that input is returned
            as the `test` split.

    Returns:
        The splits, each with the fields `image` and `label`.

    Example:
        >>> options = ImageOptions(root="photos")
        >>> splits = read_images(read_folders, options, ModelInputs(), Context())
    """
    if not isinstance(inputs, ModelInputs):
        raise UserError("This model does not take images. Try model=timm or model=cifar_resnet.")
    manifest, new = Manifest(options, context, partial(_mirror_options, options)), context.new_input
    found = _find_new(manifest.locations, new) if new else reader(manifest.locations)
    listings = _list(found, manifest)
    # Splits that use the same source share its cached pixels.
    fields = {id(each.source): each.source for each in listings.values()}
    images = {key: options.field(source, inputs=inputs) for key, source in fields.items()}
    classes_before, samples = _training_classes(manifest), {}
    for split, listing in listings.items():
        image = images[id(listing.source)]
        image.takes_only_bytes |= bool(context.loader.backend)
        image = image if listing.rows is None else image.only(listing.rows)
        samples[split] = manifest.split_samples(split, {"image": image})
    manifest.report_faults()
    if lost := sorted(classes_before - _training_classes(manifest)):
        raise UserError(
            f"No readable training image is left for {some_of(lost)}. "
            "Replace the images, or remove the class."
        )
    if new and new.place is None:
        samples["test"] = manifest.split_samples(None, {"image": options.field([], inputs=inputs)})
    splits = manifest.splits(
        found.name,
        samples,
        preprocessing=manifest.labels_for_checkpoint(),
        sample_note=found.sample_note,
    )
    if new and new.place and "test" in splits:
        splits.listed_input = list(_input_rows(found.splits["test"], manifest, splits["test"]))
    return splits


def _mirror_options(options: ImageOptions, url: str) -> dict[str, Any]:
    """Return the arguments of `Mirror.update` for a URL.

    A list of images is fetched with the images under its folder, unless `data.image_dir` is set.
    """
    beside = _is_image if is_table(url) and not options.image_dir else None
    return {"beside": beside, "may_skip": _is_image if options.on_error == "skip" else None}


def _find_new(locations: Locations, new: NewInput) -> Found:
    if new.place is None:
        return Found("", {})
    # Reuse training's label columns, because any numeric column could pass for a regression target.
    columns = new.model.preprocessing.get("label_columns")
    if new.needs_labels and columns and locations.sniffer.label_column is None:
        locations = replace(locations, sniffer=replace(locations.sniffer, label_column=columns))
    listing = read_new(locations, new.model.label_numbers().keys(), new.needs_labels)
    if new.needs_labels and listing.labels is None:
        raise no_labels(new.place)
    return Found(locations.dataset_name() or new.place, {"test": listing})


def _list(found: Found, manifest: Manifest) -> dict[str, Listing]:
    """Enter the splits in the manifest, and check their labels before any image is read."""
    listings = {s: listing for s, listing in found.splits.items() if len(listing) or s == "train"}
    listings = dict(sorted(listings.items(), key=lambda item: item[0] != "train"))
    share_one_source(listings, manifest.locations.tree if manifest.cache.is_on else None)
    manifest.count_unused_files(_is_image)
    for listing in found.splits.values():
        manifest.left_out.extend(listing.left_out)
        manifest.left_out.add_faults(listing.bad_lines)
    manifest.parts = {split: listing.as_part() for split, listing in listings.items()}
    if not manifest.skips:
        manifest.report_faults()
    # Hugging Face marks a sample that has no label with -1.
    manifest.ignore(["-1"] if found.class_names else [])
    names = found.class_names or {name: name for name in found.classes or ()}
    manifest.read_labels((lambda labels: names) if names else None)
    return listings


def _training_classes(manifest: Manifest) -> set[str]:
    train = manifest.parts.get("train")
    return set(train.counts()) if train and manifest.labelling.field.kind == "classes" else set()


def _input_rows(listing: Listing, manifest: Manifest, samples: Samples) -> Iterator[InputRow]:
    part = manifest.parts["test"]
    causes = {left.name: left.detail or left.reason for left in manifest.left_out.listed}
    served = {row: place for place, row in enumerate(part.rows().tolist())}
    images = (
        InputRow(samples.origin.as_given(name), served.get(row), {}, causes.get(name, ""))
        for row, name in enumerate(map(part.name, range(len(part.codes))))
    )
    for table, record in listing.input_rows:
        keys = table.keys_of(record)
        if record.problem:
            yield InputRow(record.text, None, keys, record.problem)
        else:
            yield next(images)._replace(keys=keys)
    yield from images


def _is_image(path: str) -> bool:
    return suffix_of(path) in SUFFIXES
