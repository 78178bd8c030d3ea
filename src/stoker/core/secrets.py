"""Keep passwords, tokens and signatures out of everything that a run prints or stores.

A secret is recognised in three ways: by its format, by a name such as `password` in front of it, or
by being the value of a setting or an environment variable that has such a name.
"""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

MASK = "*hidden*"
# The minimum length of a token. Shorter values would match ordinary text too often.
_LEAST = 8
_PASSWORD = r"(?:password|passwd|passphrase)"
_TOKEN = (
    r"(?:secret|signature|authorization|(?:api|access|account|secret|private)[_-]?key"
    r"|(?<!pad_)(?<!eos_)(?<!bos_)(?<!unk_)(?<!sep_)(?<!cls_)(?<!mask_)token)"
)
_NAME = re.compile(rf".*?(?:({_PASSWORD})|{_TOKEN})", re.IGNORECASE)
_END = r"""\s'"\\"""
_GIVEN = r"""(?:['"]?[=:] ?['"]*(?:Bearer |Basic )?)"""
_NO_SECRET = rf"(?!(?:null|none|true|false)\b|[^{_END}]*\$\{{)"
# In each pattern, group 1 captures the secret.
_FORMS = [
    re.compile(form, re.IGNORECASE)
    for form in (
        rf"://[^{_END}/:@]*:(?!\d+(?:[/{_END}]|$)){_NO_SECRET}([^{_END}]+?)@(?![^{_END}/]*@)",
        rf"https?://{_NO_SECRET}([^{_END}/:@]+)@",
        rf"[?&](?:[\w.-]*(?:sig|key|credential|auth|code)|pwd?|pass)={_NO_SECRET}([^{_END}&#]+)",
        rf"[?&][\w.-]+={_NO_SECRET}((?=[\w%+=~-]*\d)[\w%+=~-]{{20,}})",
        rf"""{_PASSWORD}[=:] ?['"]{_NO_SECRET}([^'"\n]+)['"]""",
        rf"(?:{_PASSWORD}|;pwd){_GIVEN}{_NO_SECRET}([^{_END},;&}}]+)",
        rf"{_TOKEN}{_GIVEN}{_NO_SECRET}(?![./~])([\w%+/=.~-]{{{_LEAST},}})",
        r"(?-i:\b((?:hf|gh[pousr])_[A-Za-z0-9]{30,}|github_pat_\w{30,}|sk-[\w-]{32,}"
        r"|xox[abprs]-[\w-]{10,}|eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,}))",
    )
]
_remembered: set[str] = set()


def hidden(text: str) -> str:
    """Return the text with each secret replaced by `MASK`."""
    return _hidden(text, _in_environment())


def _in_environment() -> set[str]:
    return {value for name, value in os.environ.items() if _is_secret(name, value)}


def _hidden(text: str, known: set[str]) -> str:
    for form in _FORMS:
        text = form.sub(_masked, text)
    for secret in sorted(known | _remembered, key=len, reverse=True):
        # A plain word such as `postgres` also occurs in names and paths, so it is masked only when
        # it is the whole text.
        if len(secret) >= _LEAST and (text == secret or not secret.isalpha()):
            text = text.replace(secret, MASK)
    return text


def cleaned(value: Any, name: str = "") -> Any:
    """Return a copy of a config's plain values with the secrets masked.

    The secrets are remembered, so that `hidden` also masks them in any later text.
    """
    return _cleaned(value, name, _in_environment())


def _cleaned(value: Any, name: str, known: set[str]) -> Any:
    if type(value) is dict:
        _remembered.update(str(item) for key, item in value.items() if _is_secret(str(key), item))
        return {key: _cleaned(item, str(key), known) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_cleaned(item, "", known) for item in value)
    if _is_secret(name, value):
        return MASK
    return _hidden(value, known) if isinstance(value, str) else value


@contextmanager
def kept_from_libraries(config: dict[str, Any]) -> Iterator[None]:
    """Mask secrets in `sys.argv`, and in stdout and stderr if the config contains any.

    Experiment trackers record the command line and print their URLs.
    """
    sys.argv[:] = map(hidden, sys.argv)
    if cleaned(config) == config:
        yield
        return
    with redirect_stdout(_Filtered(sys.stdout)), redirect_stderr(_Filtered(sys.stderr)):
        yield


class _Filtered:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return self._stream.write(hidden(text) if isinstance(text, str) else text)

    def flush(self) -> None:
        self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _is_secret(name: str, value: object) -> bool:
    if type(value) not in (str, int) or not (match := _NAME.fullmatch(name)):
        return False
    text = str(value)
    if match[1]:
        return bool(text)
    return len(text) >= _LEAST and not text.startswith(("<", "[")) and not os.path.exists(text)


def _masked(match: re.Match[str]) -> str:
    start, end = (at - match.start() for at in match.span(1))
    return match[0][:start] + MASK + match[0][end:]
