"""Copy the files at a URL into the cache folder, so that readers can treat them as local data.

Each run lists the URL once, and fetches only the files that are new or have changed:

    files/          the files, under their paths in the store
    parts/          the files that are being fetched
    fetched.jsonl   a name, size and version for each file, added once it is in place
"""

import json
import os
import posixpath
import re
import shutil
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from stoker.cache.entries import disk_room, locked
from stoker.cache.eviction import mark_in_use
from stoker.core.console import log, say, size
from stoker.core.errors import UserError, some_of
from stoker.core.hashing import hash_of
from stoker.core.parallel import in_parallel
from stoker.core.paths import reason, refuse_secret, rename
from stoker.readers.bucket import Bucket, NoAnswer, Refused, RemoteFile
from stoker.readers.tree import CLASS_FILES

NameTest = Callable[[str], bool]
_NOT_ON_WINDOWS = re.compile(
    r'[<>:"|?*\\\x01-\x1f]|[. ]$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', re.I
)


class Mirror:
    """The local copy of one URL.

    After `update`, the files are protected from cache eviction for as long as this object exists.
    """

    def __init__(self, key: str, url: str, cache_dir: Path) -> None:
        refuse_secret(key, url)
        self.key, self.url, self.cache_dir = key, url, cache_dir
        first, _, chained = url.partition("::")
        scheme, _, rest = first.partition("://")
        # The URLs of one store share a folder, so that their copies keep the store's layout.
        store = scheme, rest.partition("/")[0], chained
        self.folder = cache_dir / f"remote-{hash_of(*store)}"
        self._top_url = ""

    def update(self, beside: NameTest | None = None, may_skip: NameTest | None = None) -> Path:
        """Bring the copy up to date, and return the local path that corresponds to the URL.

        Args:
            beside: If the URL is a single file, other files under its folder are also fetched when
                this function accepts their names.
            may_skip: If the store refuses a file and this function accepts its name, the file is
                left empty. The reader then counts it as unreadable.
        """
        bucket = Bucket(self.key, self.url)
        if self.url.startswith("file://"):
            return Path(bucket.path)
        self._top_url = unquote(bucket.url_of(bucket.path)).removesuffix(
            unquote(bucket.name(bucket.path))
        )
        place = self._local(bucket.name(bucket.path), is_pattern=True)
        whole = self.folder / f"whole-{hash_of(self.url, bool(beside))}"
        try:
            # Listing needs no lock, so ranks do it in parallel.
            folder, listed, wanted = _listing(bucket, beside)
        except NoAnswer as error:
            if not whole.exists():
                raise
            cause = str(error).partition(". Check")[0]
            log.warning(f"{cause}. The earlier copy is used, and may be out of date.")
            mark_in_use(self, self.folder)
            return place
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with locked(self.folder):
                mark_in_use(self, self.folder)
                self._follow(bucket, folder, listed, wanted, may_skip)
                whole.touch()
        except OSError as error:
            raise UserError(
                f"{self.url} cannot be copied into {self.cache_dir}: {reason(error)}. "
                "Set data.cache_dir to another folder."
            ) from error
        return place

    def urls(self) -> dict[str, str]:
        """Return a mapping from the folder of the copies to the URL that it mirrors."""
        return {f"{self.folder / 'files'}{os.sep}": self._top_url}

    def _follow(
        self,
        bucket: Bucket,
        folder: str | None,
        listed: list[RemoteFile],
        wanted: list[RemoteFile],
        may_skip: NameTest | None,
    ) -> None:
        """Remove the local files that were deleted or changed, and fetch the missing files."""
        fetched, top = self._fetched(), self.folder / "files"
        now = {bucket.name(file.path): file for file in listed}
        _refuse_clashes(self.url, [bucket.name(file.path) for file in wanted])
        if folder is None:
            beside = os.path.dirname(self._local(bucket.name(bucket.path)))
            names = [bucket.name(bucket.path).rpartition("/")[2], *CLASS_FILES]
            local = [path for name in names if os.path.isfile(path := os.path.join(beside, name))]
        else:
            start = self._local(bucket.name(folder))
            local = [os.path.join(at, name) for at, _, names in os.walk(start) for name in names]
        current, stale = set(), list[str]()
        for path in local:
            name = path[len(str(top)) + 1 :].replace(os.sep, "/")
            file, nbytes = now.get(name), os.path.getsize(path)
            if file and fetched.get(name) == (nbytes, file.size, file.version):
                current.add(name)
            elif not (file and may_skip and may_skip(name) and not nbytes):
                stale.append(path)
        missing = [file for file in wanted if bucket.name(file.path) not in current]
        needed = sum(file.size or 0 for file in missing)
        held = sum(map(os.path.getsize, [*stale, *map(str, self.folder.glob("parts/*"))]))
        if needed > (room := disk_room(self.folder) + held):
            raise OSError(f"{size(needed)} is needed, and there is room for {size(room)}")
        for mark in self.folder.glob("whole-*") if missing else ():
            mark.unlink()
        for path in stale:
            os.remove(path)
            # An empty folder would be mistaken for a class.
            with suppress(OSError):
                os.removedirs(os.path.dirname(path))
        if missing:
            counts = f"{len(missing):,} of its {len(wanted):,} files ({size(needed)})"
            say("fetch", f"{self.url}: {counts}, into {self.folder}")
            self._fetch(bucket, missing, may_skip)

    def _fetch(self, bucket: Bucket, files: list[RemoteFile], may_skip: NameTest | None) -> None:
        parts, stop, lock = self.folder / "parts", threading.Event(), threading.Lock()
        parts.mkdir(exist_ok=True)

        def fetch(number: int) -> str | None:
            file = files[number]
            name, part = bucket.name(file.path), parts / hash_of(*file)
            path = self._local(name)
            if stop.is_set():
                return None
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                bucket.read(file, part, stop)
            except Refused as error:
                if not (may_skip and may_skip(name)):
                    raise
                path.open("ab").close()
                return str(error)
            line = json.dumps([name, part.stat().st_size, file.size, file.version])
            rename(part, path)
            with lock:
                # Start with a newline, because a killed run may have left the last line unfinished.
                journal.write(f"\n{line}".encode())
            return None

        with open(self.folder / "fetched.jsonl", "ab", buffering=0) as journal:
            options = {"threads": bucket.threads, "chunk": 1, "label": "fetching"}
            faults = [*filter(None, in_parallel(fetch, len(files), on_end=stop.set, **options))]  # type: ignore[arg-type]
        shutil.rmtree(parts)
        if faults:
            log.warning(
                f"{len(faults):,} files were not fetched, and are treated as empty files. "
                f"{faults[0]}"
            )

    def _fetched(self) -> dict[str, tuple[object, ...]]:
        found = {}
        with suppress(FileNotFoundError), open(self.folder / "fetched.jsonl", "rb") as lines:
            for line in lines:
                with suppress(ValueError):
                    name, *facts = json.loads(line)
                    found[name] = tuple(facts)
        return found

    def _local(self, name: str, is_pattern: bool = False) -> Path:
        """Return the local path of a file in the store.

        A store allows any name, so this rejects names that are invalid on this machine or that
        would lead outside the copy.
        """
        parts = name.split("/") if name else []
        for part in parts:
            plain = re.sub(r"[*?]", "x", part) if is_pattern else part
            is_odd = os.name == "nt" and _NOT_ON_WINDOWS.search(plain)
            if is_odd or part in ("", ".", "..") or "\0" in part:
                raise UserError(
                    f"{self.url} holds {name!r}, which is not a valid file path on this machine. "
                    "Rename it."
                )
        return self.folder.joinpath("files", *parts)


def _listing(
    bucket: Bucket, beside: NameTest | None
) -> tuple[str | None, list[RemoteFile], list[RemoteFile]]:
    """Return the folder that was listed (or None), all its files, and the files to fetch."""
    try:
        folder, single = bucket.path, bucket.file(bucket.path)
    except Refused:
        # Credentials may allow access to everything under a folder, but not to the folder's path.
        if not bucket.as_pattern() and (listed := bucket.files_under(bucket.path)):
            return bucket.path, listed, listed
        if not bucket.as_pattern():
            raise
        folder, single = bucket.path, None
    fits: Callable[[str], object] = bool
    if single:
        folder, name = folder.rpartition("/")[0], bucket.name(bucket.path)
        fits = lambda path: bucket.name(path) == name  # noqa: E731
    elif pattern := bucket.as_pattern():
        folder, fits = pattern
    class_files = [posixpath.join(folder, name) for name in CLASS_FILES]
    # Do not list the file's folder, which may be huge or forbidden.
    if single and not beside:
        found, closed = [single], []
        for path in sorted({*class_files} - {bucket.path}):
            try:
                found += filter(None, [bucket.file(path)])
            except Refused:
                closed.append(posixpath.basename(path))
        if closed and not found[1:]:
            log.warning(
                f"If there is a class file beside {bucket.url}, it is not used: the store does "
                f"not let {some_of(closed)} be read."
            )
        return None, found, found
    listed = bucket.files_under(folder)
    if not any(fits(file.path) for file in listed):
        raise UserError(f"{bucket.key}={bucket.url} does not exist, or holds no file. Check it.")
    wanted = [
        file
        for file in listed
        if fits(file.path) or file.path in class_files or (beside and beside(file.path))
    ]
    return folder, listed, wanted


def _refuse_clashes(url: str, names: list[str]) -> None:
    """Raise an error if two of the store's files or class folders would have one local path."""
    folders = {name[: slash.start()] for name in names for slash in re.finditer("/", name)}
    same = str if sys.platform == "linux" else str.casefold
    seen: dict[str, str] = {}
    for name in (*(f"{folder}/" for folder in folders), *names):
        if (other := seen.setdefault(same(name.rstrip("/")), name)) != name:
            raise UserError(
                f"{url} holds {some_of(sorted([other, name]))}, which would be one path on this "
                "machine. Rename one of them."
            )
