"""Render conversations with a model's chat template, and find the assistant's replies in them."""

import re
from collections.abc import Iterator
from dataclasses import replace
from os.path import commonprefix
from typing import Any, NamedTuple

from stoker.core.errors import UserError
from stoker.core.hub import first_line
from stoker.core.paths import data_path, reason
from stoker.text.tokenizer import Tokenizer

# This template suits a base model, because it needs no special token except the end of a text.
PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token }}"
    "{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content | trim }}"
    "{{ (eos_token if message.role == 'assistant' else '') + '\\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
_CHOOSE = "Pass data.chat_template=plain, or data.chat_template=FILE for a Jinja template."
_GENERATION_MARK = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")

Message = dict[str, Any]
# The start and the exclusive end of a reply, in characters.
Span = tuple[int, int]


class Conversation(NamedTuple):
    """A conversation of a chat dataset, with its place in its file.

    Args:
        name: The conversation's place in its file, for messages.
        messages: Dicts with a `role` and a `content`.
        tools: The JSON schemas of the tools that the assistant may call.
        fault: The reason why the conversation cannot be read, or an empty string.

    Example:
        >>> Conversation("chats.jsonl, line 1", [{"role": "user", "content": "Hello"}])
    """

    name: str
    messages: list[Message]
    tools: list[Any] | None = None
    fault: str = ""


def with_chat_template(tokenizer: Tokenizer, choice: str | None) -> Tokenizer:
    """Return the tokenizer with the chat template that `data.chat_template` chooses.

    Args:
        tokenizer: The model's tokenizer.
        choice: "plain", the path of a Jinja file, or None for the model's own template.

    Example:
        >>> tokenizer = with_chat_template(tokenizer, "plain")
    """
    if choice is None:
        return tokenizer
    if choice == "plain":
        return replace(tokenizer, chat_template=PLAIN_TEMPLATE)
    path = data_path("data.chat_template", choice)
    try:
        return replace(tokenizer, chat_template=path.read_text("utf-8-sig"))
    except (OSError, UnicodeError) as error:
        cause = reason(error) if isinstance(error, OSError) else "it is not UTF-8 text"
        raise UserError(f"{path} cannot be read: {cause}. {_CHOOSE}") from error


class ChatTemplate:
    """A tokenizer's chat template, which transformers renders in its sandbox.

    If the template has `{% generation %}` marks, they delimit the replies. Otherwise a reply runs
    from the template's generation prompt through the special token that ends the turn.

    Args:
        tokenizer: A tokenizer that has a `chat_template`.

    Attributes:
        stop_ids: The ids of the tokens that end a reply.

    Example:
        >>> text, spans = ChatTemplate(tokenizer).with_replies(conversation)
        >>> replies = [text[start:end] for start, end in spans]
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        from transformers.utils.chat_template_utils import render_jinja_template

        if not tokenizer.chat_template:
            raise UserError(f"{tokenizer.name} has no chat template. {_CHOOSE}")
        self._render, self._source = render_jinja_template, tokenizer.chat_template
        self._special_tokens = tokenizer.named_tokens()
        self._is_marked = bool(_GENERATION_MARK.search(self._source))
        try:
            self._opening, after_reply = self._delimiters()
        except UserError as error:
            raise UserError(f"{error} {_CHOOSE}") from error
        self._openings = re.compile(re.escape(self._opening))
        added = tokenizer.backend.get_added_tokens_decoder().items()
        endings = [
            (after_reply.index(token.content), number, token.content)
            for number, token in added
            if token.content.strip() and token.content in after_reply
        ]
        if not endings:
            raise UserError(
                f"The chat template ends a reply with {after_reply!r:.60}, which has no special "
                f"token of {tokenizer.name}, so the model could not learn to stop. End each reply "
                "with {{ eos_token }}, or pass data.chat_template=plain."
            )
        _, closing_id, self._closing = min(endings)
        self.stop_ids = sorted({n for n in (closing_id, tokenizer.end_id) if n is not None})

    def render(self, conversation: Conversation, is_prompt: bool = False) -> str:
        """Return a conversation as text. A prompt ends with the opening of the next reply."""
        return self._rendered(conversation, add_generation_prompt=is_prompt)[0][0]

    def with_replies(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """Return a conversation as text, with the spans of the replies that are to be learnt.

        A reply that has `"weight": 0` is context only, as in OpenAI's format.
        """
        replies = [message for message in conversation.messages if message["role"] == "assistant"]
        if "tool_calls" not in self._source and any(reply.get("tool_calls") for reply in replies):
            raise UserError("It has tool calls, which this chat template would leave out.")
        [text], marked = self._rendered(conversation, return_assistant_tokens_mask=self._is_marked)
        spans = marked[0] if self._is_marked else [*self._spans(conversation, replies, text)]
        if all(reply.get("weight") != 0 for reply in replies):
            return text, spans
        if len(spans) != len(replies):
            raise UserError("The chat template does not mark each reply once, so `weight` is lost.")
        pairs = zip(spans, replies, strict=True)
        return text, [span for span, reply in pairs if reply.get("weight") != 0]

    def _spans(
        self, conversation: Conversation, replies: list[Message], text: str
    ) -> Iterator[Span]:
        # Searching for the opening of each reply is much faster than rendering each turn again. It
        # is safe unless a message quotes the opening, or the template varies the opening.
        starts = [found.end() for found in self._openings.finditer(text)]
        if not self._opening or len(starts) != len(replies):
            starts = [*self._starts_by_rendering(conversation, text)]
        for start, reply in zip(starts, replies, strict=True):
            # A reply may quote the closing token, so the search for that token skips the content.
            content = reply["content"].strip()
            closing = text.find(self._closing, start)
            if self._closing in content and (at := text.find(content, start)) >= 0:
                closing = text.find(self._closing, at + len(content))
            yield start, len(text) if closing < 0 else closing + len(self._closing)

    def _starts_by_rendering(self, conversation: Conversation, text: str) -> Iterator[int]:
        for turn, message in enumerate(conversation.messages):
            if message["role"] == "assistant":
                earlier = conversation._replace(messages=conversation.messages[:turn])
                prompt = self.render(earlier, is_prompt=True)
                start = _shared_length(prompt, text)
                if len(prompt) - start > len(self._opening):
                    raise UserError(
                        "The chat template rewrites earlier turns, so the replies cannot be found. "
                        "Give data.chat_template a template with {% generation %} marks."
                    )
                yield start

    def _delimiters(self) -> tuple[str, str]:
        """Return the text that opens a reply, and the text between a reply and the next turn."""
        turns = zip(("user", "assistant", "user"), ("\ue000", "\ue001", "\ue002"), strict=True)
        messages = [{"role": role, "content": content} for role, content in turns]
        whole, first = Conversation("", messages), Conversation("", messages[:1])
        if not (found := re.search("\ue000(.*)\ue001(.*)\ue002", self.render(whole), re.DOTALL)):
            raise UserError("The chat template does not write the content of each message.")
        prompt = self.render(first, is_prompt=True)
        opening = prompt[_shared_length(prompt, self.render(first)) :]
        # Templates such as Mistral's have no generation prompt, as the user's turn ends with one.
        return opening or found[1].rstrip(" "), found[2]

    def _rendered(self, conversation: Conversation, **options: Any) -> Any:
        try:
            return self._render(
                [conversation.messages],
                conversation.tools,
                chat_template=self._source,
                **options,
                **self._special_tokens,
            )
        # A template is a program, which can fail in any way on messages that it does not expect.
        except Exception as error:
            raise UserError(f"The chat template fails: {first_line(error).rstrip('.')}.") from error


def _shared_length(first: str, second: str) -> int:
    """Return the number of leading characters that two texts have in common."""
    return len(commonprefix([first, second]))  # noqa: RUF071
