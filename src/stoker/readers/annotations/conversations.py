"""Read the conversations of a chat dataset from JSON Lines, JSON or Parquet."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_128

from stoker.core.console import say
from stoker.core.errors import UserError, some_of
from stoker.core.hashing import hash_of
from stoker.core.paths import reason
from stoker.readers.annotations.documents import json_records, parquet_rows, read_json_text
from stoker.readers.data_files import DataFiles
from stoker.readers.splits import Splits
from stoker.readers.tables.rows import open_lines
from stoker.text.chat_template import Conversation, Message
from stoker.text.collate import TokenTally
from stoker.text.conversations import Conversations, as_messages
from stoker.text.field import TokenizerChoice

_RECORDS = re.compile(r"\.(jsonl?|ndjson|parquet)(\.gz)?$", re.IGNORECASE)
_PLAIN = re.compile(r"\.(txt|text)(\.gz)?$", re.IGNORECASE)
_TABLE = re.compile(r"\.(csv|tsv|xlsx)(\.gz)?$", re.IGNORECASE)
# JSON that starts like this spans many lines, unless each line is a list of messages.
_MANY_LINES = re.compile(r"\[|\{\s*\n")
_LIST_OF_MESSAGES = re.compile(r'\[ *\{ *"(role|content|from)"')
# The `datasets` library writes these files beside its data.
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}

# The usual keys of each part of a record. The first key that a record has is used.
_MESSAGES = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt", "question", "query", "input")
_RESPONSES = ("response", "completion", "output", "answer")
_CONTEXTS = ("input", "context")
_SYSTEM = ("system", "system_prompt")


@dataclass(frozen=True)
class ChatFiles:
    """The conversations in some files, which are read again on each iteration.

    A record that cannot be read is yielded with its `fault`.

    Args:
        paths: The files.
        encoding: The files' encoding, if it is not UTF-8 and they have no byte-order mark.
        prompt_column: The key of a record's prompt, or of its list of messages.
        response_column: The key of a record's response.
        are_prompts: If True, a record needs no response, and a text file has a prompt on each line.

    Example:
        >>> for conversation in ChatFiles([Path("train.jsonl")]):
        ...     print(conversation.messages)
    """

    paths: Sequence[Path]
    encoding: str | None = None
    prompt_column: str | None = None
    response_column: str | None = None
    are_prompts: bool = False

    @property
    def where(self) -> str:
        """The files' names, for messages."""
        return some_of(self.paths, 1)

    def content_hash(self) -> str:
        """Return a hash of the files' contents, and of the settings with which they are read."""
        digest = xxh3_128()
        for path in self.paths:
            try:
                with open(path, "rb") as file:
                    while block := file.read(1 << 20):
                        digest.update(block)
            except OSError as error:
                raise UserError(f"{path} cannot be read: {reason(error)}.") from error
            digest.update(b"\0")
        return hash_of(digest.digest(), self)

    def __iter__(self) -> Iterator[Conversation]:
        for path in self.paths:
            for place, record in self._records(path):
                try:
                    yield Conversation(f"{path}, {place}", *self._parts(record))
                except UserError as error:
                    yield Conversation(f"{path}, {place}", [], fault=str(error))

    def _records(self, path: Path) -> Iterator[tuple[str, Any]]:
        """Yield each record with its location. A line that is not JSON yields a `UserError`."""
        if _TABLE.search(path.name):
            raise UserError(f"{path} is a table. Save it as JSON Lines or Parquet.")
        if path.suffix.lower() == ".parquet":
            yield from parquet_rows(path)
            return
        with open_lines(path, self.encoding) as lines:
            start = lines.file.read(1 << 16).lstrip("\ufeff \t\n")
        is_text = self.are_prompts and not _RECORDS.search(path.name) and start[:1] != "{"
        if not is_text and _MANY_LINES.match(start) and not _LIST_OF_MESSAGES.match(start):
            yield from json_records(path, read_json_text(path, self.encoding))
            return
        with open_lines(path, self.encoding) as lines:
            for line in lines:
                if text := line.strip().rstrip("\x1a"):
                    yield f"line {lines.number}", text if is_text else _parsed(text)

    def _parts(self, record: Any) -> tuple[list[Message], list[Any] | None]:
        """Return the messages and the tools of a record in any of the supported formats."""
        if isinstance(record, UserError):
            raise record
        if isinstance(record, list) or (isinstance(record, str) and self.are_prompts):
            return as_messages(record), None
        if not isinstance(record, dict):
            raise UserError(f"It is {record!r:.60}, and not a JSON object.")
        prompt_key, response_key = self.prompt_column, self.response_column
        if not prompt_key or (self.are_prompts and prompt_key not in record):
            prompt_key = _first_key(record, _MESSAGES + _PROMPTS)
        response_key = response_key or _first_key(record, _RESPONSES)
        prompt, response = record.get(prompt_key), record.get(response_key)
        if prompt_key in _MESSAGES and not self.response_column:
            # Some datasets store the list of messages as a string of JSON.
            parsed = _parsed(prompt) if isinstance(prompt, str) else None
            prompt, response = parsed if isinstance(parsed, list) else prompt, None
        elif prompt is None or (
            response is None and not self.are_prompts and not isinstance(prompt, list)
        ):
            raise UserError(
                f"It has the keys {[*record]!r:.200}, but no `messages`, or no prompt with a "
                "response. Name their keys with data.prompt_column and data.response_column."
            )
        if not isinstance(prompt, list) and prompt_key not in _MESSAGES:
            # Alpaca's `input` and Dolly's `context` follow the instruction.
            others = [key for key in _CONTEXTS if key not in (prompt_key, response_key)]
            if context := record.get(_first_key(record, others)):
                prompt = f"{prompt}\n\n{context}" if prompt != "" else context
            prompt = [*_history(record.get("history")), {"role": "user", "content": prompt}]
        messages = as_messages(prompt)
        if (system := record.get(_first_key(record, _SYSTEM))) and messages[0]["role"] != "system":
            messages = as_messages([{"role": "system", "content": system}]) + messages
        if isinstance(response, list):
            # With a list of messages as the response, any replies in the prompt are only context.
            messages = [message | {"weight": 0} for message in messages] + as_messages(response)
        elif response is not None and not self.are_prompts:
            messages += as_messages([{"role": "assistant", "content": response}])
        tools = record.get("tools") or None
        if not isinstance(
            tools := _parsed(tools) if isinstance(tools, str) else tools, list | None
        ):
            raise UserError("Its `tools` must be a list of JSON schemas.")
        return messages, tools


def _first_key(record: dict[str, Any], keys: Sequence[str]) -> str | None:
    return next((key for key in keys if record.get(key) is not None), None)


def _history(pairs: Any) -> list[Message]:
    """Convert the `history` of the Alpaca format, which lists earlier prompts and responses."""
    if not isinstance(pairs := pairs or [], list) or not all(
        isinstance(pair, list) and len(pair) == 2 for pair in pairs
    ):
        raise UserError("Its `history` must be a list of [prompt, response] pairs.")
    turns = chain.from_iterable(zip(("user", "assistant"), pair, strict=True) for pair in pairs)
    return [{"role": role, "content": content} for role, content in turns]


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it is nested too deeply, or a number is too long")
        return UserError(f"It is not valid JSON: {cause}.")


def read_conversations(
    files: DataFiles,
    tokenizer: TokenizerChoice,
    max_length: int | None = None,
    chat_template: str | None = None,
    encoding: str | None = None,
    prompt_column: str | None = None,
    response_column: str | None = None,
) -> Splits:
    """Read a chat dataset into splits that have one `Conversations` field, named `text`.

    A record has `messages`, or ShareGPT's `conversations`, or a prompt and a response, or Alpaca's
    `instruction`, `input` and `output`. The input of `task=predict` is read as prompts.

    Args:
        files: The files under `data.root`.
        tokenizer: The tokenizer or the name of a model.
        max_length: Longer conversations are truncated to this many tokens.
        chat_template: "plain" or the path of a Jinja file, to replace the model's own template.
        encoding: The files' encoding, if it is not UTF-8 and they have no byte-order mark.
        prompt_column: The key of a record's prompt, or of its list of messages.
        response_column: The key of a record's response.

    Example:
        >>> splits = read_conversations(files, "HuggingFaceTB/SmolLM2-135M-Instruct")
    """
    are_prompts = not files.needs_labels
    if files.model:
        prompt_column = prompt_column or files.recorded.get("prompt_column")
        response_column = response_column or files.recorded.get("response_column")

    def is_chat_file(name: str) -> bool:
        is_data = _RECORDS.search(name) or (are_prompts and _PLAIN.search(name))
        return bool(is_data) and Path(name).name not in _METADATA

    if files.model and chat_template:
        raise UserError("A trained model keeps its chat template. Leave data.chat_template out.")
    # A checkpoint has its template, so the template's file may be gone.
    chat_template = None if files.recorded else chat_template
    paths = [path for path in files.under() if is_chat_file(path.name) or path == files.root]
    samples, truncated, total = {}, 0, 0
    for split, own in files.by_split(paths, files.split_of, "JSON Lines, JSON or Parquet").items():
        source = ChatFiles(own, encoding, prompt_column, response_column, are_prompts)
        field = Conversations(source, tokenizer, max_length, chat_template, are_prompts)
        usable = files.samples(text=field)
        tokenizer, max_length, chat_template = field.tokenizer, None, None
        limit, without_replies = tokenizer.max_length, field.without_replies
        for name in without_replies.values():
            files.leave_out(name, f"It has no reply to learn within data.max_length={limit}.")
        rows = usable.index_of(np.arange(len(usable)))
        samples[split] = usable.only(~np.isin(rows, [*without_replies]))
        if not len(samples[split]):
            advice = f"Raise data.max_length from {limit}" if field.truncated else "Check the file"
            raise UserError(f"{source.where} has no conversation that can be used. {advice}.")
        truncated, total = truncated + field.truncated, total + len(usable)
    if truncated:
        say("tokens", f"{truncated:,} of {total:,} conversations are truncated to {limit} tokens")
    splits = files.splits(
        samples, is_chat_file, prompt_column=prompt_column, response_column=response_column
    )
    splits.tally = TokenTally(field.tokenizer, truncated / total)
    return splits
