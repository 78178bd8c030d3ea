"""The `Conversations` field, for tuning a chat model on the assistant's replies."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from itertools import islice
from operator import itemgetter
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
import tokenizers
from xxhash import xxh3_64_digest

from stoker.cache.cache import Cache, Key
from stoker.cache.entries import Entry
from stoker.core.console import say
from stoker.core.errors import UserError
from stoker.core.hashing import hash_of
from stoker.core.host import Host
from stoker.samples.batch import Batch
from stoker.samples.field import Field, StoredValues, Workload
from stoker.samples.info import Record
from stoker.text.chat_template import ChatTemplate, Conversation, Message, Span, with_chat_template
from stoker.text.collate import PadCollate
from stoker.text.field import TokenizerChoice, chosen_tokenizer, decoded
from stoker.text.tokenizer import TYPE_SHIFT, Tokenizer
from stoker.text.words import NO_TAG

# Raise this number whenever the same conversations would be stored differently.
_VERSION = 1
# The number of conversations that are tokenised in one call.
_PIECE = 256
# A stored value starts with the two halves of the conversation's content hash. The token ids
# follow, and the tokens of replies have the bit `_IS_REPLY` set.
_HEAD, _IS_REPLY = 2, 1 << TYPE_SHIFT

_OTHER_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_ROLES = {"system", "developer", "user", "assistant", "tool", "ipython", "function"}


@runtime_checkable
class ConversationSource(Protocol):
    """Conversations that are read lazily, so that a warm cache needs only their content hash."""

    @property
    def where(self) -> str: ...

    def __iter__(self) -> Iterator[Conversation]: ...

    def content_hash(self) -> str: ...


def as_messages(turns: Any) -> list[Message]:
    """Check a conversation's turns, and return them as dicts with a `role` and a text `content`.

    A string is one message of the user. ShareGPT's keys `from` and `value` are converted.
    """
    if isinstance(turns, str):
        turns = [{"role": "user", "content": turns}]
    if not isinstance(turns, list | tuple) or not turns:
        raise UserError(f"Its messages are {turns!r:.60}. Give a list of messages.")
    return [*map(_as_message, turns)]


def _as_message(turn: Any) -> Message:
    if not isinstance(turn, Mapping) or not isinstance(
        role := turn.get("role") or turn.get("from"), str
    ):
        raise UserError(f"The message {turn!r:.60} needs a `role` and a `content`.")
    if (role := _OTHER_ROLES.get(role.strip().lower(), role.strip().lower())) not in _ROLES:
        raise UserError(f"The role {role!r:.40} is unknown. Use system, user, assistant or tool.")
    content = turn.get("content", turn.get("value"))
    if isinstance(content, list):
        parts: list[Any] = [
            part.get("text") if isinstance(part, Mapping) else part for part in content
        ]
        content = "".join(parts) if all(isinstance(part, str) for part in parts) else content
    if type(content) in (int, float):
        content = str(content)
    elif content is None and turn.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise UserError(f"A message of the {role} has the content {content!r:.60}. Give a text.")
    if role in ("user", "assistant") and not content.strip() and not turn.get("tool_calls"):
        raise UserError(f"A message of the {role} is empty.")
    others = {k: v for k, v in turn.items() if v is not None and k not in ("from", "value")}
    return others | {"role": role, "content": content}


class _ConversationList(list[Conversation]):
    where = "a list in memory"

    def __init__(self, items: Iterable[Any]) -> None:
        for number, item in enumerate(items):
            try:
                self.append(Conversation(f"Conversation {number}", as_messages(item)))
            except UserError as error:
                raise UserError(f"Conversation {number} cannot be used. {error}") from None

    def content_hash(self) -> str:
        return hash_of(*self)


class Conversations(Field):
    """A field of conversations, which are rendered with a chat template and tokenised once.

    A batch has `input_ids`, `attention_mask` and `labels`, and is padded on the right. The labels
    are the ids of the tokens of the assistant's replies, and -100 for all other tokens. Each
    conversation has its own row, so conversations never attend to each other.

    Args:
        conversations: A list of messages for each sample. A message is a dict with a `role` and a
            `content`.
        tokenizer: The tokenizer or the name of a model, as for `Text`.
        max_length: Longer conversations are truncated to this many tokens.
        chat_template: "plain" or the path of a Jinja file, to replace the model's own template.
        as_prompts: Store each conversation up to the start of its last reply, for generation.
            Prompts are not truncated.

    Example:
        >>> chat = [{"role": "user", "content": "2 + 2?"}, {"role": "assistant", "content": "4"}]
        >>> field = fields.Conversations([chat], "HuggingFaceTB/SmolLM2-135M-Instruct")
    """

    draws, sorts_whole_epoch = False, True
    entry: Entry

    def __init__(
        self,
        conversations: Iterable[Sequence[Message] | str] | ConversationSource,
        tokenizer: TokenizerChoice,
        max_length: int | None = None,
        chat_template: str | None = None,
        as_prompts: bool = False,
    ) -> None:
        if not isinstance(conversations, ConversationSource):
            conversations = _ConversationList(conversations)
        # The number of conversations in a file is known only once the field is stored.
        super().__init__(range(len(conversations) if isinstance(conversations, list) else 1))
        self.conversations, self.as_prompts = conversations, as_prompts
        first = () if isinstance(tokenizer, Tokenizer) else islice(conversations, 100)
        texts = [message["content"] for each in first for message in each.messages] or ["."]
        records = [Record(0, text.encode(errors="replace").decode(), None, "") for text in texts]
        tokenizer = chosen_tokenizer(tokenizer, records, max_length)
        if type(tokenizer) is not Tokenizer:
            raise UserError(
                f"The tokenizer of {tokenizer.name} does not tell which characters a token is "
                "from, so the replies cannot be found. Choose another model."
            )
        self.tokenizer = with_chat_template(tokenizer, chat_template)
        self.collate = PadCollate(tokenizer.pad_id)

    @property
    def truncated(self) -> int:
        """The number of conversations that were longer than `max_length`."""
        return self.entry.notes["truncated"]

    @property
    def without_replies(self) -> dict[int, str]:
        """The name of each conversation that has no reply within `max_length`, by source row."""
        return dict(self.entry.notes["without_replies"])

    def store(self, cache: Cache) -> None:
        source, tokenizer = self.conversations, self.tokenizer
        notes: dict[str, Any] = {"truncated": 0, "without_replies": [], "faults": []}
        settings = _VERSION, self.as_prompts, tokenizer.as_plain_values(), tokenizers.__version__
        key = Key("conversations", source.where, (source.content_hash(), settings))

        def values() -> Iterator[np.ndarray]:
            template = ChatTemplate(tokenizer)
            if cache.is_on:
                say("cache", f"tokenising the conversations of {source.where}, once")
            encoded = self._encoded(template, cache.threads)
            return (self._value(row, *parts, notes) for row, parts in enumerate(encoded))

        self.entry = entry = cache.open(key, values, notes=notes)
        self.sources = range(entry.rows)
        self._faults = {row: (name, cause) for row, name, cause in entry.notes["faults"]}
        heads = entry.values.take(entry.offsets[:-1, None] + np.arange(_HEAD))
        self._digests = heads.astype(np.int32).view(np.uint64).ravel()

    def _encoded(
        self, template: ChatTemplate, threads: int
    ) -> Iterator[tuple[Conversation, list[Span], Any]]:
        """Yield each conversation with its replies' spans and its encoding.

        The tokenizer releases the GIL, so it works while this thread renders the next piece.
        """
        rendered = (self._rendered(template, each) for each in self.conversations)
        pending: deque[tuple[Any, Any, Future[Any]]] = deque()
        encode = self.tokenizer.backend.encode_batch
        with ThreadPoolExecutor(threads) as pool:
            while (piece := [*islice(rendered, _PIECE)]) or pending:
                if piece:
                    conversations, texts, spans = zip(*piece, strict=True)
                    future = pool.submit(encode, [*texts], add_special_tokens=False)
                    pending.append((conversations, spans, future))
                if not piece or len(pending) > threads:
                    conversations, spans, future = pending.popleft()
                    yield from zip(conversations, spans, future.result(), strict=True)

    def _rendered(
        self, template: ChatTemplate, conversation: Conversation
    ) -> tuple[Conversation, str, list[Span]]:
        if conversation.fault:
            return conversation, "", []
        try:
            if self.as_prompts:
                text, spans = template.render(_as_prompt(conversation), True), list[Span]()
            elif any(message["role"] == "assistant" for message in conversation.messages):
                text, spans = template.with_replies(conversation)
            else:
                raise UserError("It has no reply of the assistant.")
            text.encode()
        except UnicodeError:
            return conversation._replace(fault="It has half of a UTF-16 surrogate pair."), "", []
        except UserError as error:
            return conversation._replace(fault=str(error)), "", []
        return conversation, text, spans

    def _value(
        self,
        row: int,
        conversation: Conversation,
        spans: list[Span],
        encoding: Any,
        notes: dict[str, Any],
    ) -> np.ndarray:
        """Return the array to store, and record in `notes` what is wrong with the conversation."""
        said = "\0".join(f"{each['role']}\0{each['content']}" for each in conversation.messages)
        head = np.frombuffer(xxh3_64_digest(said.encode(errors="replace")), np.int32)
        if conversation.fault:
            notes["faults"].append((row, conversation.name, conversation.fault))
            return head
        tokens = np.array(encoding.ids, np.int32)
        if not self.as_prompts:
            offsets, limit, has_reply = encoding.offsets, self.tokenizer.max_length, False
            notes["truncated"] += len(tokens) > limit
            tokens = tokens[:limit]
            for start, end in spans:
                # A token belongs to a reply if the two overlap.
                first = bisect_right(offsets, start, key=itemgetter(1))
                tokens[first : bisect_left(offsets, end, key=itemgetter(0))] |= _IS_REPLY
                has_reply |= first < limit
            if not has_reply:
                notes["without_replies"].append((row, conversation.name))
        return np.concatenate([head, tokens])

    def batch(self, values: StoredValues, rng: np.random.Generator) -> Batch:
        starts = self.entry.offsets.take(values.rows) + _HEAD
        lengths = self.entry.offsets.take(values.rows + 1) - starts
        batch = self.collate.gather(self.entry.values, starts, lengths, has_types=True)
        batch["labels"] = batch["input_ids"].masked_fill(batch.pop("token_type_ids") == 0, NO_TAG)
        return batch

    def from_inputs(self, items: Any) -> Self:
        is_one = isinstance(items, str) or isinstance(next(iter(items), None), Mapping)
        field = type(self)([items] if is_one else items, self.tokenizer, as_prompts=True)
        field.store(Cache("none"))
        for row, cause in field.faults(is_thorough=True).items():
            raise UserError(f"{field.name(row)} cannot be used. {cause}")
        field.is_stored = True
        return field

    def faults(self, is_thorough: bool) -> dict[int, str]:
        return {row: cause for row, (_, cause) in self._faults.items()} if len(self) else {}

    def lengths(self) -> np.ndarray | None:
        return self.of_samples(self.entry.shapes[:, 0] - _HEAD) if len(self) else None

    def workload(self, batch_size: int, host: Host) -> Workload:
        return Workload(True, batch_size * self.tokenizer.max_length * 24, is_cheap=True)

    def for_checkpoint(self) -> dict[str, Any]:
        return self.tokenizer.for_checkpoint()

    def model_facts(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer}

    def show(self, batch: Any, name: str) -> list[str]:
        return decoded(self.tokenizer, batch)

    def name(self, source_row: int) -> str:
        if source_row in self._faults:
            return self._faults[source_row][0]
        return self.tokenizer.decode((self.entry[source_row][_HEAD:] & ~_IS_REPLY).tolist())

    def original(self, source_row: int) -> Conversation:
        conversation = self._listed[source_row]
        return _as_prompt(conversation) if self.as_prompts else conversation

    @cached_property
    def _listed(self) -> list[Conversation]:
        return [*self.conversations]


def _as_prompt(conversation: Conversation) -> Conversation:
    """Remove the conversation's last message, if that is a reply."""
    has_reply = conversation.messages[-1]["role"] == "assistant"
    return conversation._replace(messages=conversation.messages[:-1]) if has_reply else conversation
