"""The `Words` field for token classification, and functions that find entities in tags."""

import re
from collections.abc import Collection, Iterable, Sequence, Sized
from dataclasses import replace
from itertools import accumulate
from typing import Any, Self

import numpy as np
from xxhash import xxh3_64_intdigest

from stoker.cache.entries import Entry, build_in_memory
from stoker.core.console import say
from stoker.core.errors import UserError, some_of
from stoker.core.hashing import digest_of
from stoker.core.host import Host
from stoker.samples.batch import Batch
from stoker.samples.field import Field, StoredValues, Workload
from stoker.samples.info import Record
from stoker.samples.labels import Vocabulary, as_label, listed
from stoker.text.collate import PadCollate
from stoker.text.field import TokenizerChoice, chosen_tokenizer, decoded
from stoker.text.tokenizer import Tokenizer

_MARKED = re.compile(r"([BIESLUM])(?:[-_](.*))?")

# The default `ignore_index` of torch's cross-entropy.
NO_TAG = -100
# Replaces a word that the tokenizer drops entirely, so that the word's tag still has a token.
STAND_IN = "?"


def marks_entities(tags: Collection[str]) -> bool:
    """Return True if a tag set marks entities, as opposed to parts of speech or similar.

    A few stray tags, such as a zero in place of the letter O, do not change the answer.

    Args:
        tags: The distinct tags of a dataset.

    Example:
        >>> marks_entities(["O", "B-PER", "I-PER"]), marks_entities(["NOUN", "VERB"])
        (True, False)
    """
    has_kinds = any(tag[:2] in ("B-", "I-", "B_", "I_") for tag in tags)
    return not (strays := stray_tags(tags)) or (has_kinds and 2 * len(strays) < len(tags))


def stray_tags(tags: Iterable[str]) -> list[str]:
    """Return the tags that are neither `O` nor an entity tag such as `B-PER`.

    Args:
        tags: The tags to check.

    Example:
        >>> stray_tags(["O", "B-PER", "0"])
        ['0']
    """
    return [tag for tag in tags if tag != "O" and not _MARKED.fullmatch(tag)]


def continues_entity(tag: str) -> bool:
    """Return True if a word with this tag belongs to the same entity as the word before it."""
    return bool(_MARKED.fullmatch(tag)) and tag[0] in "IELM"


def entities(tags: Sequence[str]) -> set[tuple[int, int, str]]:
    """Find the entities in a sentence's tags.

    As in the CoNLL evaluation script, an `I-` tag that continues no entity begins a new entity.

    Args:
        tags: A tag for each word, in a scheme such as BIO, BIOES or BILOU.

    Returns:
        The start, the exclusive end and the type of each entity.

    Example:
        >>> sorted(entities(["B-PER", "I-PER", "O", "B-LOC"]))
        [(0, 2, 'PER'), (3, 4, 'LOC')]
    """
    found, is_open = list[tuple[int, int, str]](), False
    for at, tag in enumerate(tags):
        mark, kind = match.groups("") if (match := _MARKED.fullmatch(tag)) else ("S", tag)
        if is_open and mark in "IELM" and found[-1][2] == kind:
            found[-1] = found[-1][0], at + 1, kind
        elif tag != "O":
            found.append((at, at + 1, kind))
        is_open = mark in "BIM"
    return {*found}


def marked(words: Sequence[str], tags: Sequence[str]) -> str:
    """Return a sentence as text, with each entity and its type in brackets.

    Args:
        words: The words of the sentence.
        tags: A tag for each word.

    Example:
        >>> marked(["Ada", "Lovelace", "left", "London"], ["B-PER", "I-PER", "O", "B-LOC"])
        '[Ada Lovelace: PER] left [London: LOC]'
    """
    shown = [*words]
    for start, end, kind in entities(tags):
        shown[start] = f"[{shown[start]}"
        shown[end - 1] += f": {kind}]" if kind else "]"
    return " ".join(shown)


class Words(Field):
    """A field for token classification, with a list of words and their tags for each sample.

    A batch has `input_ids`, `attention_mask` and `labels`. The label of a word's first token is the
    index of the word's tag in `classes`. Every other token has the label -100.

    Args:
        words: A list of words for each sample.
        tags: A list for each sample, with one tag for each word.
        tokenizer: The tokenizer or the name of a model, as for `Text`.
        classes: The order of the tags. By default they are sorted.
        max_length: The maximum number of tokens in a sample. The default is the tokenizer's limit.
        divide: Split a sentence that is too long into several samples, instead of raising an
            error. `sentence_numbers` then says which sentence each sample is from.

    Example:
        >>> fields.Words([["Ada", "left"]], [["B-PER", "O"]], "text_scratch").classes
        ['B-PER', 'O']
    """

    draws, needs_entry = False, True
    entry: Entry

    def __init__(
        self,
        words: Iterable[Sequence[str]],
        tags: Iterable[Sequence[Any]],
        tokenizer: TokenizerChoice,
        classes: Sequence[Any] | None = None,
        max_length: int | None = None,
        divide: bool = False,
    ) -> None:
        self.words, given = [*words], [*tags]
        super().__init__(range(len(self.words)))
        if len(given) != len(self.words):
            raise UserError(f"Words is given {len(self):,} sentences, and tags for {len(given):,}.")
        names = [_checked(row, self.words[row], row_tags) for row, row_tags in enumerate(given)]
        flat = [name for sentence in names for name in sentence]
        numbers = Vocabulary.for_field("Words", flat, classes).numbers
        self.classes = [*numbers]
        self.tags = [[numbers[name] for name in sentence] for sentence in names]
        records = [
            Record(row, " ".join(sentence), None, "") for row, sentence in enumerate(self.words)
        ]
        self.tokenizer = tokenizer = chosen_tokenizer(tokenizer, records, max_length)
        if type(tokenizer) is not Tokenizer:
            raise UserError(
                f"The tokenizer of {tokenizer.name} does not tell which word a token is from. "
                "Choose another model."
            )
        self.collate = PadCollate(tokenizer.pad_id, tokenizer.pad_side)
        # Replacements for the words that have no token, or more tokens than the model takes.
        self.stand_ins = dict.fromkeys(self._words_with_no_token(), STAND_IN)
        self.sentence_numbers, self.stands_alone = [*range(len(self.words))], divide
        if divide:
            self._divide_long_sentences()

    def _divide_long_sentences(self) -> None:
        parts = [
            (number, part)
            for number, (words, tags) in enumerate(zip(self.words, self.tags, strict=True))
            for part in self._parts_that_fit(words, tags, 0, len(words))
        ]
        if divided := {number for number, part in parts if part.start}:
            limit = self.tokenizer.max_length
            say("tokens", f"{len(divided):,} sentences have over {limit} tokens, and are divided")
        self.words = [self.words[number][part] for number, part in parts]
        self.tags = [self.tags[number][part] for number, part in parts]
        self.sentence_numbers, self.sources = [number for number, _ in parts], range(len(parts))

    def _parts_that_fit(
        self, words: Sequence[str], tags: list[int], start: int, stop: int
    ) -> list[slice]:
        """Halve `words[start:stop]` until each part fits, cutting between entities if possible."""
        text = " ".join(self.stand_ins.get(word, word) for word in words[start:stop])
        limit = self.tokenizer.max_length
        # Few tokenizers make more tokens than there are bytes, so a short text surely fits.
        if 2 * len(text.encode(errors="replace")) < limit - 4:
            return [slice(start, stop)]
        if len(self.tokenizer.backend.encode(text)) <= limit:
            return [slice(start, stop)]
        if stop - start == 1:
            self.stand_ins[words[start]] = words[start][: max(1, limit // 4 - 1)]
            return [slice(start, stop)]
        middle, reach = (start + stop) // 2, (stop - start) // 4
        cut = min(
            range(middle - reach, middle + reach + 1),
            key=lambda at: (continues_entity(self.classes[tags[at]]), abs(at - middle)),
        )
        halves = ((start, cut), (cut, stop))
        return [part for half in halves for part in self._parts_that_fit(words, tags, *half)]

    def read(self, source: int) -> np.ndarray:
        """Tokenise a sample's words as one sentence, and return each token's id and label."""
        words = [self.stand_ins.get(word, word) for word in self.words[source]]
        encoding, limit = self.tokenizer.backend.encode(" ".join(words)), self.tokenizer.max_length
        if len(encoding) > limit:
            raise UserError(
                f"Sample {source} has {len(encoding):,} tokens, and the model takes {limit:,}, so "
                f"its last words would get no tag. Pass divide=True. It begins "
                f"{self.name(source):.60}"
            )
        word_tokens = np.flatnonzero([text is not None for text in encoding.sequence_ids])
        starts = [*accumulate((len(word) + 1 for word in words[:-1]), initial=0)]
        firsts = np.searchsorted(np.array(encoding.offsets)[word_tokens, 1], starts, "right")
        if len({*firsts.tolist()} - {len(word_tokens)}) < len(words):
            raise UserError(
                f"The tokenizer gives some words of sample {source} no token of their own. Choose "
                f"another model. The sample begins {self.name(source):.60}"
            )
        labels = np.full(len(encoding), NO_TAG)
        labels[word_tokens[firsts]] = self.tags[source]
        return np.column_stack([encoding.ids, labels]).astype(np.int32)

    def batch(self, values: StoredValues, rng: np.random.Generator) -> Batch:
        stored = [*values]
        batch = self.collate.stack([value[:, 0] for value in stored], has_types=False)
        labels = replace(self.collate, pad_id=NO_TAG).stack(
            [value[:, 1] for value in stored], False
        )
        batch["labels"] = labels["input_ids"]
        return batch

    def from_inputs(self, items: Any) -> Self:
        """Return a field of untagged sentences. Each is a list of words, or a text with spaces."""
        given = [items] if isinstance(items, str) else items
        words = [item.split() if isinstance(item, str) else item for item in given]
        tags = [self.classes[:1] * len(each) if isinstance(each, Sized) else [] for each in words]
        field = type(self)(words, tags, self.tokenizer, self.classes, divide=True)
        field.entry, field.is_stored = build_in_memory(map(field.read, field.sources), {}), True
        return field

    def contents(self) -> object:
        sentences = [list(words) for words in self.words]
        return digest_of(sentences, self.tags, self.tokenizer.as_plain_values())

    def lengths(self) -> np.ndarray | None:
        return self.of_samples(self.entry.shapes[:, 0]) if len(self) else None

    def workload(self, batch_size: int, host: Host) -> Workload:
        return Workload(True, batch_size * self.tokenizer.max_length * 24, is_cheap=True)

    def for_checkpoint(self) -> dict[str, Any]:
        return self.tokenizer.for_checkpoint()

    def show(self, batch: Any, name: str) -> list[str]:
        return decoded(self.tokenizer, batch)

    def model_facts(self) -> dict[str, Any]:
        return {"tokenizer": self.tokenizer}

    def name(self, source_row: int) -> str:
        return " ".join(self.words[source_row])

    def original(self, source_row: int) -> Sequence[str]:
        return self.words[source_row]

    def digests(self) -> np.ndarray:
        """Return a hash of each sample's words. Equal sentences match even if their tags differ."""
        each = (xxh3_64_intdigest(ascii([*words]).encode()) for words in self.words)
        return self.of_samples(np.fromiter(each, np.uint64))

    def target_digests(self) -> np.ndarray | None:
        return super().digests()

    def _words_with_no_token(self) -> set[str]:
        """Return the words that the tokenizer drops, as BERT's does with an emoji joiner."""
        words = sorted({word for sentence in self.words for word in sentence})
        encodings = self.tokenizer.backend.encode_batch_fast(words, add_special_tokens=False)
        unseen = [
            word
            for word, encoding in zip(words, encodings, strict=True)
            if not encoding.ids or not word.strip()
        ]
        if unseen:
            shown = some_of(map(ascii, unseen))
            say("tokens", f"the model sees `{STAND_IN}` for words that have no token: {shown}")
        return {*unseen}


def _checked(row: int, words: Any, tags: Any) -> list[str]:
    """Check a sample's words and tags, and return the tags as strings."""
    is_list = isinstance(words, Sequence | np.ndarray) and not isinstance(words, str)
    if not is_list or not len(words) or not all(isinstance(word, str) for word in words):
        raise UserError(f"Words is given {words!r:.60} for sample {row}. Give it a list of words.")
    if (
        isinstance(tags, str)
        or not isinstance(tags, Iterable)
        or len(tags := listed(tags)) != len(words)
    ):
        raise UserError(
            f"Sample {row} has {len(words)} words, {' '.join(words)!r:.60}, and the tags "
            f"{tags!r:.60}. Give a list with one tag for each word."
        )
    return [as_label("Words", row, tag) for tag in tags]
