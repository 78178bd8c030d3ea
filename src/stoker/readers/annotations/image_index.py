"""Find the image that an annotation names, and the split that a list of names assigns to it."""

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path, PurePath, PurePosixPath

from stoker.core.errors import UserError
from stoker.images.decode import is_image
from stoker.readers.data_files import DataFiles
from stoker.readers.tables.rows import read_text
from stoker.samples.labels import one_spelling

# The last parts of a path, with the file's suffix left out, as images are often converted.
_Tail = tuple[str, ...]
# The split that each list assigns. A later list overrides an earlier list.
_LISTS = {"trainval": "train", "train": "train", "valid": "val", "val": "val", "test": "test"}
_ANNOTATION_SUFFIXES = (".json", ".xml", ".yaml", ".yml", ".txt")


def images_under(files: DataFiles, top: Path) -> list[Path]:
    """List the images under a folder, without opening the annotation files to check them."""
    paths = (path for path in files.under(top) if path.suffix not in _ANNOTATION_SUFFIXES)
    return [path for path in paths if is_image(str(path))]


def listed_splits(files: DataFiles, stems: Collection[str], task: str) -> dict[str, str]:
    """Return the split of each file stem in lists such as `train.txt`, or {} if there are none.

    Pascal VOC's lists in `ImageSets/<task>` are preferred. Other lists count only if they name some
    of `stems`, and if no folder is named after a split.
    """
    paths = files.under()
    lists = [path for name in _LISTS for path in paths if path.name.lower() == f"{name}.txt"]
    if not (chosen := [path for path in lists if path.parts[-3:-1] == ("ImageSets", task)]):
        has_split_folders = any(map(files.split_of, {path.parent for path in paths}))
        chosen = [p for p in lists if p.parts[-3:-2] != ("ImageSets",) and not has_split_folders]
    splits: dict[str, str] = {}
    for path in chosen:
        lines = filter(None, map(str.strip, read_text(path).splitlines()))
        listed = [line if line in stems else _first_stem(line, stems) for line in lines]
        if any(stem in stems for stem in listed):
            splits |= dict.fromkeys(listed, _LISTS[path.stem.lower()])
            files.take([path])
    # Some datasets list only the images that are held out.
    if splits and "train" not in splits.values() and chosen[0].parts[-3:-2] != ("ImageSets",):
        return dict.fromkeys(stems, "train") | splits
    return splits


def _first_stem(line: str, stems: Collection[str]) -> str:
    """Return the stem of the file that a line names. Labels or a mask's path may follow it."""
    whole, first = (PurePosixPath(text.replace("\\", "/")) for text in (line, line.split()[0]))
    return next((stem for stem in (first.name, first.stem, whole.stem) if stem in stems), line)


def _parts_of(path: PurePath) -> _Tail:
    """Return a path's folders and stem in one Unicode form, because macOS may decompose accents."""
    parts = (*path.parent.parts, path.stem)
    return parts if str(path).isascii() else tuple(map(one_spelling, parts))


class ImageIndex:
    """An index of the images under a folder, by every ending of their paths.

    A lookup takes constant time.
    """

    def __init__(self, files: DataFiles, top: Path, images: list[Path]) -> None:
        self.files, self.top, self.images = files, top, images
        self.stems = {image.stem for image in images}
        self._folders = {image.parent for image in images}
        self._folder_names = {one_spelling(n) for folder in self._folders for n in folder.parts}
        self._split_of = {folder: files.split_of(folder, top) for folder in self._folders}
        self._splits = {*self._split_of.values()}
        self._by_tail: dict[_Tail, list[Path]] = defaultdict(list)
        self._by_split_and_tail: dict[tuple[str | None, _Tail], list[Path]] = defaultdict(list)
        for image in images:
            parts = _parts_of(image)
            for start in range(len(parts)):
                self._by_tail[parts[start:]].append(image)
                self._by_split_and_tail[self._split_of[image.parent], parts[start:]].append(image)
        # For each image that was found: the quality of the match, the annotation, and the name that
        # the annotation used.
        self._claims: dict[Path, tuple[tuple[int, ...], Path, str]] = {}

    def find(self, name: str, annotation: Path, is_second_choice: bool = False) -> Path:
        """Return the image that `annotation` calls `name`.

        A name may be a path from another machine, so only its last parts have to match.

        Raises:
            UserError: If no image or several match, or if the image belongs to another name.
        """
        named = PurePosixPath(name.replace("\\", "/"))
        parts = tuple(part for part in _parts_of(named) if part != "..")
        beside = self._by_tail.get((*_parts_of(annotation)[:-1], *parts))
        candidates = beside or self._elsewhere(parts, annotation)
        same_suffix = [image for image in candidates[:8] if image.suffix == named.suffix]
        if len(candidates) > 1 and (len(candidates) > 8 or len(same_suffix) != 1):
            raise UserError(
                f"{annotation} is about the image {name}, and {self.top} has several of that name. "
                "Pass data.image_dir=FOLDER."
            )
        if not candidates:
            raise self._missing(annotation, name)
        image = (same_suffix or candidates)[0]
        has_whole_name = _parts_of(image)[-len(parts) :] == parts
        fit = not is_second_choice, has_whole_name, image.parent == annotation.parent
        self._claim(image, (*fit, bool(same_suffix)), annotation, name)
        self.files.take([image])
        return image

    def find_own(self, annotation: Path, stated: str) -> Path:
        """Return the image of an annotation file that is about one image, whose name it states.

        Files are often renamed after they are annotated, so an image with the name of the
        annotation file is preferred to the stated name.
        """
        if annotation.stem in self.stems:
            return self.find(annotation.stem + (Path(stated).suffix or ".jpg"), annotation)
        return self.find(stated or annotation.name, annotation, is_second_choice=True)

    def _elsewhere(self, parts: _Tail, annotation: Path) -> list[Path]:
        start = next((at for at in range(len(parts)) if parts[at:] in self._by_tail), None)
        # If the folder that is named exists, the image should have been in it.
        if start is None or (start and parts[start - 1] in self._folder_names):
            return []
        split = self.files.split_of(annotation)
        if split and split in self._splits:
            found = self._by_split_and_tail.get((split, parts[start:]))
            found = found or self._by_split_and_tail.get((None, parts[start:]), [])
        else:
            found = self._by_tail[parts[start:]]
        # An annotation in a folder of images does not refer to an image in a sibling folder.
        is_bare = len(parts) - start == 1
        if is_bare and annotation.parent in self._folders and len(found) == 1:
            return [image for image in found if image.parent.parent != annotation.parent.parent]
        return found

    def _claim(self, image: Path, fit: tuple[int, ...], annotation: Path, name: str) -> None:
        """Record that a name refers to an image.

        If two names lead to the same image, the image of the worse match is reported as missing.
        """
        claim = fit, annotation, name
        earlier = self._claims.setdefault(image, claim)
        are_other_names = earlier[1] == annotation and earlier[2] != name
        if are_other_names or earlier[0][:2] != fit[:2]:
            raise self._missing(*min(earlier, claim)[1:])

    def _missing(self, annotation: Path, name: str) -> UserError:
        return UserError(
            f"{annotation} is about the image {name}, which is missing from {self.top}. Restore "
            "the image, remove it from the annotations, or pass data.image_dir=FOLDER."
        )
