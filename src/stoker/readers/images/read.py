"""Read images: find them, decode them once into the cache, and return each split's `Samples`."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal

from annotated_types import Gt

from stoker.console import log
from stoker.data.context import Context, NewInput
from stoker.data.splits import InputRow, Splits
from stoker.errors import SampleError, UserError, some_of
from stoker.fields.field import Field
from stoker.fields.image import Image
from stoker.fields.samples import Samples
from stoker.images.compiled.machine_code import kernel
from stoker.images.crops import Size
from stoker.images.decode import SUFFIXES, suffix_of
from stoker.images.depth import Channels, Levels, TypedRange
from stoker.images.device import ModelInputs
from stoker.images.pixels import MAX_MEGAPIXELS, Pixels, StoreFormat, usual_store_size
from stoker.images.sources import Files
from stoker.readers.images.decoded import Decoded
from stoker.readers.images.find import read_new
from stoker.readers.images.found import Found, Listing
from stoker.readers.images.listed import part_of, shared_sources
from stoker.readers.images.places import places_of
from stoker.readers.layout import Locations
from stoker.readers.locate import locate
from stoker.readers.manifest import Manifest, no_labels
from stoker.readers.options import TableOptions
from stoker.readers.tree import is_table
from stoker.samples.left_out import LeftOut, report_faults
from stoker.tables.columns import Choice

Reader = Callable[[Locations], Found]


@dataclass(kw_only=True)
class ImageOptions(TableOptions):
    """The `data.*` keys that say where images are, and how they are cached."""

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

    def places(self) -> dict[str, str | None]:
        return super().places() | {"image_dir": self.image_dir}


def read_images(
    reader: Reader, options: ImageOptions, inputs: ModelInputs, context: Context
) -> Splits:
    """Each split's `image` and `label`. `reader` finds them, and `inputs` are the network's."""
    if not isinstance(inputs, ModelInputs):
        raise UserError("This model does not take images. Try model=timm or model=cifar_resnet.")
    locations = locate(options, context, partial(_mirror_options, options))
    manifest, skip = Manifest(options, locations, context), options.on_error == "skip"
    if options.cache_ram_gb and options.cache == "auto":
        manifest.cache.mode = "memory"
    found = _find_new(locations, context.new_input) if context.new_input else reader(locations)

    decoded, image_folder = _list(found, manifest, options)
    if not skip:
        manifest.report_faults(skip)
    manifest.ignore(["-1"] if found.class_names else [])  # It is Hugging Face's mark for no label.
    names = found.class_names or {name: name for name in found.classes or ()}
    manifest.read_labels((lambda labels: names) if names else None)

    budgets = ((gb or math.inf) * 1e9 for gb in (options.cache_disk_gb, options.cache_ram_gb))
    decoded.fill_cache(*budgets)
    _drop_unreadable(decoded, manifest, skip)
    kernel()  # Now, or every worker process would compile it for itself.

    blank = Image([], options.image_size, inputs=inputs)
    fields: dict[str, dict[str, Field]] = {
        split: {"image": blank.over(pixels, rows)} for split, (pixels, rows) in decoded.items()
    }
    blank = blank.over(decoded.like)
    splits = manifest.splits(
        found.name, fields, blank.for_checkpoint() | manifest.labels_for_checkpoint()
    )
    splits.input_facts |= blank.model_facts()
    splits.sample_note, splits.image_folder = found.sample_note, image_folder
    splits.on_sample_error = partial(_report_all_unreadable, decoded, manifest)
    if context.new_input and context.new_input.place is None:
        splits["test"] = Samples(image=blank)
    elif context.new_input and "test" in splits:
        splits.listed_input = list(_input_rows(found.splits["test"], manifest, splits["test"]))
    return splits


def _mirror_options(options: ImageOptions, url: str) -> dict[str, Any]:
    """A list comes with the images under its folder, unless they are said to be elsewhere."""
    beside = _is_image if is_table(url) and not options.image_dir else None
    return {"beside": beside, "may_skip": _is_image if options.on_error == "skip" else None}


def _find_new(locations: Locations, new: NewInput) -> Found:
    if new.place is None:
        return Found("", {})
    columns = new.model.preprocessing.get("label_columns")  # Any number could pass for a value.
    if new.needs_labels and columns and locations.sniffer.label_column is None:
        locations = replace(locations, sniffer=replace(locations.sniffer, label_column=columns))
    listing = read_new(locations, new.model.label_numbers().keys(), new.needs_labels)
    if new.needs_labels and listing.labels is None:
        raise no_labels(new.place)
    return Found(locations.dataset_name() or new.place, {"test": listing})


def _list(found: Found, manifest: Manifest, options: ImageOptions) -> tuple[Decoded, str]:
    """Enter the images in the manifest. This returns their pixels, and `Splits.image_folder`."""
    context, tree = manifest.context, manifest.locations.tree
    listings = {s: listing for s, listing in found.splits.items() if len(listing) or s == "train"}
    sources = shared_sources(listings, tree if manifest.cache.is_on else None)
    manifest.count_unused_files(_is_image)
    for listing in found.splits.values():
        manifest.left_out.extend(listing.left_out)
        manifest.left_out.add_faults(listing.bad_lines)
    if options.on_error == "raise" and len(listings.get("train", ())):
        manifest.report_faults(skip=False)  # Before the images are read, which takes long.

    size = options.store_size
    store_size = usual_store_size(options.image_size) if size == "auto" else size
    like = Pixels(Files([]), store_size, options.max_megapixels, None, options.store_format)
    decoded = Decoded(sources, listings, like, manifest.cache)
    stored = context.stored_preprocessing
    asked = options.pixel_range, options.channels
    digests, warnings = decoded.survey(asked if stored is None else Levels.of_model(stored))
    if listings:
        manifest.findings.note("pixels", warnings)
    for split, listing in listings.items():
        manifest.parts[split] = part_of(listing, sources[split], digests[split])
    if not context.seen.keys_are_places:
        return decoded, ""
    places, folder = places_of(sources, context.seen.folder)
    for split, part in manifest.parts.items():
        part.places = places[split]
    return decoded, folder


def _drop_unreadable(decoded: Decoded, manifest: Manifest, skip: bool) -> None:
    train = manifest.parts.get("train")
    labels_before = set(train.counts()) if train else set()
    # To check what is not cached would cost an extra epoch of decoding in every run.
    for split, rows in decoded.unreadable(manifest.parts, manifest.left_out, not skip).items():
        manifest.parts[split].leave_out(rows)
    manifest.report_faults(skip)
    lost = sorted(labels_before - train.counts().keys()) if train else []
    if lost and manifest.targets.kind == "classes":
        raise UserError(
            f"No readable training image is left for {some_of(lost)}. "
            "Replace the images, or remove the class."
        )


def _report_all_unreadable(decoded: Decoded, manifest: Manifest, error: SampleError) -> None:
    """With no cache, a bad file shows up in mid-run. Find all the others before stopping."""
    log.warning(f"{error} Checking every image now.")
    decoded.unreadable(manifest.parts, faults := LeftOut(), only_cached=False)
    report_faults(faults.faults())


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
