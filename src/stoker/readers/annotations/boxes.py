"""Recognise the format of a dataset's annotations, and read the objects on each image."""

from itertools import count
from pathlib import Path

from stoker.core.console import say
from stoker.core.errors import UserError
from stoker.images.decode import is_image
from stoker.readers.annotations.formats import Coco, LabelMe, Voc
from stoker.readers.annotations.image_index import ImageIndex, images_under
from stoker.readers.annotations.objects import Annotated, Format
from stoker.readers.annotations.yolo import Yolo
from stoker.readers.data_files import DataFiles


class BoxFiles:
    """A reader of bounding boxes in the formats of Pascal VOC, COCO, LabelMe and YOLO.

    After `splits` has run, `category_ids` has the id of each class name in COCO's or YOLO's files.

    Args:
        files: The files under `data.root`, which may also be one COCO file or YOLO's `data.yaml`.
        image_dir: The folder of the images, or None if the images are under the root.

    Example:
        >>> for sample in BoxFiles(files, image_dir=None).splits()["train"]:
        ...     print(sample.image, sample.boxes, sample.names)
    """

    def __init__(self, files: DataFiles, image_dir: str | None) -> None:
        self.files, self.category_ids = files, dict[str, int]()
        is_annotation = files.root.is_file() and not is_image(str(files.root))
        beside = files.root.parent if is_annotation else files.root
        top = files.place(image_dir or beside, "data.image_dir")
        self.index = ImageIndex(files, top, images_under(files, top))

    def splits(self) -> dict[str, list[Annotated]]:
        """Return each split's images with their objects. Images to predict on have no objects."""
        files = self.files
        if not files.needs_labels:
            return {"test": self._to_predict_on()}
        if not (recognised := self.recognised(needs_outlines=False)):
            raise UserError(
                f"{files.root} has no boxes in a known format. It contains {files.contents()}.\n"
                "The supported formats are:\n"
                "  Pascal VOC  an XML file for each image\n"
                "  COCO        a JSON file for each split, with `images` and `annotations`\n"
                "  LabelMe     a JSON file for each image, with `shapes`\n"
                "  YOLO        data.yaml, and labels/1.txt for images/1.jpg\n"
                "Set data.root to the folder of the annotations. If the images are elsewhere, also "
                "pass data.image_dir=FOLDER."
            )
        reader, found = recognised
        splits = reader.splits(found)
        self.category_ids = reader.category_ids
        return splits

    def _to_predict_on(self) -> list[Annotated]:
        """Return the images, each with its id from a COCO file or else with an unused number."""
        files, coco = self.files, Coco(self.files, self.index, needs_outlines=False)
        ids = coco.image_ids(coco.find(files.under()))
        images = self.index.images if files.root.is_dir() else [*ids] or self.index.images
        numbers = count(1 + max((n for n in ids.values() if isinstance(n, int)), default=0))
        return [
            Annotated(image, image_id=ids[image] if image in ids else next(numbers))
            for image in files.by_split(images, files.split_of, "images")["test"]
        ]

    def recognised(self, needs_outlines: bool) -> tuple[Format, list[Path]] | None:
        """Return a reader for the first format that the data has, with that format's files."""
        paths = self.files.under()
        for kind in (Coco, LabelMe, Yolo) if needs_outlines else (Voc, Coco, LabelMe, Yolo):
            reader = kind(self.files, self.index, needs_outlines)
            if found := reader.find(paths):
                say("labels", f"read from {reader.title}")
                return reader, found
        return None
