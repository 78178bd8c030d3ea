"""Download a file once, with a progress bar and a checksum."""

import hashlib
import urllib.request
from http.client import HTTPException
from pathlib import Path
from urllib.parse import urlsplit

from stoker.console import progress_bar, say
from stoker.errors import UserError
from stoker.loading.cache import locked
from stoker.paths import rename

TIMEOUT_S = 10  # To connect, and for each read.


class Unreachable(UserError):
    """The server cannot be reached, or does not offer the file."""


def download(url: str, md5: str, folder: Path) -> Path:
    """Fetch a file into `folder`, unless it is there, and check its checksum."""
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
                if not path.exists():  # Another run may have fetched it while this one waited.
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
