"""List and fetch the files under a URL, in a bucket or on a web server."""

import hashlib
import re
import threading
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from html.parser import HTMLParser
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

import fsspec
from fsspec.utils import glob_translate

from stoker.cache.entries import locked
from stoker.core.console import progress_bar, say
from stoker.core.errors import UserError, library
from stoker.core.patches import lists_folder_by_folder
from stoker.core.paths import DISK_FULL, rename

# A request spends most of its time waiting, so many threads help.
THREADS = 32
# A larger file is read in blocks of this size, so that an interrupted download can resume.
BLOCK = 8 << 20
# Seconds to wait before each retry. The clients of most stores also retry by themselves.
WAITS_S = (0.2, 1, 3)
# Seconds for which a web server may send nothing. A download has no other time limit.
SILENCE_S = 60
_VERSIONS = ["ETag", "etag", "generation", "blob_id", "CRC", "mtime", "last_modified", "modify"]
_VERSIONS += ["Last-Modified", "created"]
_PATTERN = re.compile(r"[*?{[]")

T = TypeVar("T")

# The timeout of `download`, both for connecting and for each read.
TIMEOUT_S = 10


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (target := dict(attrs).get("href")):
            self.targets.append(target)


def links_under(url: str, page: bytes) -> list[str]:
    """Return the links on a web server's index page that point inside the folder `url`.

    Links with a query string are skipped, because they only re-sort the page.
    """
    links = _Links()
    links.feed(page.decode(errors="replace"))
    urls = (urldefrag(urljoin(url, target)).url for target in links.targets)
    inside = {unquote(url): url for url in urls if "?" not in url}
    return [link for name, link in inside.items() if name[:-1].startswith(unquote(url)[:-1] + "/")]


class Refused(UserError):
    """The store answered that the file does not exist, or that access to it is denied."""


class NoAnswer(UserError):
    """The store cannot be reached, or the connection keeps failing."""


class RemoteFile(NamedTuple):
    """A file in a store."""

    # The file's path in the store.
    path: str
    size: int | None
    # A value that changes whenever the file's contents change.
    version: str


class Bucket:
    """The store that a URL points to. `path` is the URL's path within the store."""

    def __init__(self, key: str, url: str) -> None:
        self.key, self.url = key, url
        options: dict[str, Any] = {"skip_instance_cache": True}
        if url.startswith(("s3://", "s3a://")):
            library("s3fs", "s3")
            configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            options["config_kwargs"] = {"max_pool_connections": THREADS} | configured
        if web := re.search(r"(?:^|::)(https?)://", url):
            timeout = library("aiohttp", "s3").ClientTimeout(sock_connect=30, sock_read=SILENCE_S)
            configured = fsspec.config.conf.get(web[1], {}).get("client_kwargs", {})
            options[web[1]] = {"client_kwargs": {"timeout": timeout} | configured}
        try:
            self.fs, path = self._ask(url, lambda: fsspec.url_to_fs(url, **options), tries=False)
        except NoAnswer as error:
            if not isinstance(error.__cause__, ImportError | ValueError):
                raise
            raise UserError(f"{key}={url} cannot be opened. {error.__cause__}") from error
        self.is_web = path.startswith(("http://", "https://"))
        self.path = path.rstrip("/")
        # A synchronous file system has a single connection, so it gets one thread.
        self.threads = THREADS if self.fs.async_impl else 1

    def name(self, path: str) -> str:
        """Return a path relative to the top of the store, without URL escapes."""
        return (unquote(urlsplit(path).path) if self.is_web else path).lstrip("/")

    def url_of(self, path: str) -> str:
        return self.fs.unstrip_protocol(path)

    def file(self, path: str) -> RemoteFile | None:
        """Return the file at `path`, or None if the path is a folder or does not exist."""
        if not self.name(path) or (self.is_web and path == self.path and self.url.endswith("/")):
            return None

        info = self._info(path)
        is_file = info["type"] == "file" and info.get("mimetype") != "text/html"
        return _remote_file(path, info) if is_file else None

    def files_under(self, folder: str) -> list[RemoteFile]:
        """List all files under a folder. Raise an error if any folder cannot be listed."""
        if lists_folder_by_folder(self.fs):
            listed = self._walk(folder)
        else:
            listed = self._ask(self.url_of(folder), lambda: self.fs.find(folder, detail=True))
        return [
            _remote_file(path, info)
            for path, info in sorted(listed.items())
            # The web consoles of object stores mark a folder with an object whose name ends in a
            # slash.
            if info["type"] == "file" and not path.endswith("/")
        ]

    def _walk(self, top: str) -> dict[str, dict[str, Any]]:
        """List a folder recursively. fsspec's walk would silently skip a folder that fails."""
        found: dict[str, dict[str, Any]] = {}
        folders, pool = [top], ThreadPoolExecutor(self.threads)
        try:
            while folders:
                listed = (
                    entry for entries in pool.map(self._entries, folders) for entry in entries
                )
                level = {
                    entry["name"]: entry for entry in listed if entry["name"] not in (top, *folders)
                }
                found |= zip(level, pool.map(self._with_size, level.values()), strict=True)
                folders = [path for path in level if found[path]["type"] == "directory"]
        finally:
            pool.shutdown(cancel_futures=True)
        return found

    def _entries(self, folder: str) -> list[dict[str, Any]]:
        if not self.is_web:
            return self._ask(self.url_of(folder), lambda: self.fs.ls(folder, detail=True))
        url = f"{folder.rstrip('/')}/"
        links = links_under(url, self._ask(url, lambda: self.fs.cat_file(url)))
        return [
            {"name": link, "type": "directory" if link[-1] == "/" else "file"} for link in links
        ]

    def _with_size(self, entry: dict[str, Any]) -> dict[str, Any]:
        """Add the size to an entry that has none, as the entries of a web page do not.

        A missing or forbidden file raises no error here. It is reported when it is fetched.
        """
        if entry["type"] == "file" and entry.get("size") is None:
            with suppress(Refused):
                info = self._info(path := entry["name"])
                if info.get("mimetype") == "text/html" and "." not in path.rpartition("/")[2]:
                    return entry | {"type": "directory"}
                return info if info["type"] == "file" else entry
        return entry

    def _info(self, path: str) -> dict[str, Any]:
        def look() -> dict[str, Any]:
            try:
                return self.fs.info(path)
            except FileNotFoundError as error:
                # For a web server, fsspec turns any failure into FileNotFoundError.
                cause = error.__cause__
                if self.is_web and cause and getattr(cause, "status", None) not in (404, 410):
                    raise cause from None
                return {"type": "nothing"}

        return self._ask(self.url_of(path), look)

    def as_pattern(self) -> tuple[str, Callable[[str], object]] | None:
        """Return the pattern's base folder and a function that tests a path against the pattern.

        Return None if `path` is not a pattern.
        """
        if not (magic := _PATTERN.search(self.path)):
            return None
        patterns = [self.path]
        if "{" in self.path:
            patterns = [*library("braceexpand", "webdataset").braceexpand(self.path)]
        fits = re.compile("|".join(map(glob_translate, patterns))).match
        # A real folder's name may contain brackets too, so also match `path` literally.
        return self.path[: magic.start()].rpartition("/")[0], (
            lambda path: path.startswith(f"{self.path}/") or fits(path)
        )

    def read(self, file: RemoteFile, part: Path, stop: threading.Event) -> None:
        """Download a file to `part`, which may already contain the start of the same version."""

        def attempt() -> None:
            # Not every web server can resume a download.
            if self.is_web:
                self.fs.get_file(file.path, str(part))
            elif file.size is None or file.size <= BLOCK:
                part.write_bytes(self.fs.cat_file(file.path))
            else:
                with self.fs.open(file.path, block_size=BLOCK) as source, open(part, "ab") as copy:
                    if _remote_file(file.path, getattr(source, "details", {})).version not in (
                        file.version,
                        "",
                    ):
                        raise Refused(f"{self.url_of(file.path)} has just changed. Start again.")
                    source.seek(copy.tell())
                    while not stop.is_set() and (block := source.read(BLOCK)):
                        copy.write(block)
            got = part.stat().st_size
            if file.size not in (None, got) and not (self.is_web and got > (file.size or 0)):
                raise ConnectionError(f"received {got:,} bytes, but the store lists {file.size:,}")

        self._ask(self.url_of(file.path), attempt, stop=stop)

    def _ask(
        self,
        url: str,
        request: Callable[[], T],
        tries: bool = True,
        stop: threading.Event | None = None,
    ) -> T:
        waits = list(WAITS_S if tries else ())
        while True:
            try:
                return request()
            except UserError:
                raise
            except Exception as error:
                # Each client library has different exception types.
                if isinstance(error, OSError) and error.errno in DISK_FULL:
                    raise
                if refusal := _refusal(url, error):
                    raise refusal from error
                if not waits or (stop and stop.is_set()):
                    raise NoAnswer(
                        f"{url} cannot be read: {str(error).rstrip('.') or type(error).__name__}. "
                        "Check the address and the network, and start again. What has been "
                        "fetched is kept."
                    ) from error
                time.sleep(waits.pop(0))


def _remote_file(path: str, info: dict[str, Any]) -> RemoteFile:
    version = next((str(info[name]) for name in _VERSIONS if info.get(name)), "")
    return RemoteFile(path, info.get("size"), version)


def _refusal(url: str, error: Exception) -> Refused | None:
    is_denied = isinstance(error, PermissionError) or "Credential" in type(error).__name__
    # S3 answers an expired token with status 400, and gives no reason for a HEAD request.
    answer = getattr(error.__cause__, "response", None)
    code = answer.get("Error", {}).get("Code") if isinstance(answer, dict) else None
    is_denied |= code in ("400", "ExpiredToken", "InvalidToken", "TokenRefreshRequired")
    # gcsfs raises a 401 as an error with a `code`, and a 403 as a plain OSError.
    is_denied |= isinstance(error, OSError) and str(error).startswith("Forbidden")
    errors, names = (error, error.__cause__), ("status", "status_code", "code")
    if is_denied or any(getattr(e, name, None) in (401, 403) for e in errors for name in names):
        fix = "Check the credentials and what they allow."
        if url.startswith("s3"):
            fix += (
                " They come from AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, for example. For a "
            )
            fix += "public bucket, set FSSPEC_S3_ANON=true."
        return Refused(f"{url} may not be read ({str(error).rstrip('.')}). {fix}")
    if isinstance(error, FileNotFoundError):
        return Refused(f"{url} does not exist. If it has just been deleted, start again.")
    return None


class Unreachable(UserError):
    """The server cannot be reached, or does not offer the file."""


def download(url: str, md5: str, folder: Path) -> Path:
    """Download a file into `folder` and verify its checksum, unless it is already there."""
    if urlsplit(url).scheme not in ("http", "https"):
        raise UserError(f"data.url={url} must start with http:// or https://.")
    path = folder / f"{md5}-{Path(urlsplit(url).path).name}"
    part = path.with_name(f"{path.name}.part")
    if path.exists():
        return path
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(path):
            try:
                # Another run may have fetched the file while this run waited for the lock.
                if not path.exists():
                    _fetch(url, md5, part)
                    rename(part, path)
            finally:
                part.unlink(missing_ok=True)
    except (OSError, HTTPException) as error:
        raise UserError(
            f"Downloading {url} into {folder} failed: {error}. "
            "Try again, or get the file another way and pass it as data.root."
        ) from error
    return path


def _fetch(url: str, md5: str, path: Path) -> None:
    say("data", f"downloading {url}")
    try:
        response = urllib.request.urlopen(url, timeout=TIMEOUT_S)
    except (OSError, HTTPException) as error:
        raise Unreachable(
            f"{url} cannot be reached ({getattr(error, 'reason', error)})."
        ) from error
    digest, total = hashlib.md5(usedforsecurity=False), response.length
    bar = progress_bar("download", total, unit="B", unit_scale=True)
    with response, bar, open(path, "wb") as file:
        while block := response.read(1 << 16):
            file.write(block)
            digest.update(block)
            bar.update(len(block))
        if total and file.tell() < total:
            raise ConnectionError(f"the connection ended after {file.tell():,} of {total:,} bytes")
    if digest.hexdigest() != md5.lower():
        raise UserError(
            f"The file from {url} has the MD5 checksum {digest.hexdigest()}, not {md5}, so it was "
            "discarded. Try again, or get the file another way and pass it as data.root."
        )
