"""Prompts to token ids, and token ids to bytes, for one model."""

import functools
from collections.abc import Collection

from tokenrig.chat_format.expected_reply import Expected
from tokenrig.chat_format.prompt import ChatFormat
from tokenrig.chat_format.special_token_escape import SpecialTokenEscaper
from tokenrig.chat_format.special_token_marks import MARK, Markers
from tokenrig.core.errors import InvalidInput
from tokenrig.core.requests import Conversation, Generation, Prompt, RawText, TokenIds
from tokenrig.models.vocabulary import Vocabulary

# No real text averages this many characters per token, so a prompt that would need more is refused
# without being tokenized.
MOST_CHARACTERS_A_TOKEN = 128


class PromptTokenizer:
    """A model's tokenizer with its chat template. Several threads may use it at once."""

    def __init__(
        self, vocabulary: Vocabulary, template: str | None, size: int, tool_format: str = "auto"
    ) -> None:
        """`size` is the model's count of tokens, which can differ from its tokenizer's."""
        self._vocabulary = vocabulary
        self.size = size
        self._tool_format = tool_format
        self._source = template
        self.end_ids = vocabulary.end_ids
        self.piece = functools.cache(vocabulary.piece)
        self._special = {text for text, token in vocabulary.added.items() if token.special}
        self._hidden = {vocabulary.added[text].id for text in self._special} | self.end_ids
        # SentencePiece puts a space before the first word, which is no part of the text.
        word = vocabulary.encode("a", add_start=False)
        self.prefixes_space = b"".join(map(self.piece, word)).startswith(b" ")

    def visible_piece(self, token: int, markup: bool = False) -> bytes:
        """Returns a token's bytes, or none for a special or end token.

        With `markup`, tokens that are part of the format's markers are returned too.
        """
        hidden = self._hidden_in_markup if markup else self._hidden
        return b"" if token in hidden else self.piece(token)

    def check(self, tokens: Collection[int], param: str) -> None:
        check_ids(tokens, self.size, param)

    def read(
        self, request: Generation, prompt: Prompt, *, limit: int | None = None
    ) -> tuple[list[int], Expected | None]:
        """Returns the prompt's tokens, and what its reply may contain (None for plain text)."""
        tokens, text = self._encode(request, prompt, True, limit)
        chat = isinstance(prompt, Conversation)
        return tokens, self.chat_format.expected(request, text) if chat else None

    def encode(
        self,
        prompt: Prompt,
        *,
        add_start: bool = True,
        limit: int | None = None,
        request: Generation | None = None,
    ) -> list[int]:
        """A chat template writes its own start token, whatever `add_start` says."""
        return self._encode(request or Generation((prompt,)), prompt, add_start, limit)[0]

    def _encode(
        self, request: Generation, prompt: Prompt, add_start: bool, limit: int | None
    ) -> tuple[list[int], str]:
        param = "messages" if isinstance(prompt, Conversation) else "prompt"
        if isinstance(prompt, TokenIds):
            tokens, text = list(prompt.ids), ""
        else:
            text = self._text(request, prompt)
            if limit is not None and len(text) > (limit + 1) * MOST_CHARACTERS_A_TOKEN:
                raise too_long(f"{len(text)} characters", limit, param)
            add_start &= isinstance(prompt, RawText) or self._source is None
            if isinstance(prompt, Conversation) and MARK in text:
                markers = self._escaper.markers_for(request, prompt)
                tokens = self._encode_marked(text, markers, add_start)
            else:
                tokens = self._vocabulary.encode(text, add_start=add_start)
        if limit is not None and len(tokens) > limit + request.prompt_only:
            raise too_long(f"{len(tokens)} tokens", limit, param)
        self.check(tokens, param)
        return tokens, text

    def decode(self, tokens: Collection[int]) -> str:
        self.check(tokens, "tokens")
        text = b"".join(map(self.piece, tokens)).decode(errors="replace")
        return text.removeprefix(" ") if self.prefixes_space else text

    @functools.cached_property
    def chat_format(self) -> ChatFormat:
        """Made on first use, so that a broken template leaves text completions working."""
        vocabulary = self._vocabulary
        own = self._source == vocabulary.chat_template
        return ChatFormat(
            self._source,
            vocabulary.named_tokens,
            self._tool_format,
            tool_source=vocabulary.tool_template if own else None,
            tokens=vocabulary.added,
        )

    @functools.cached_property
    def reply_end_ids(self) -> frozenset[int]:
        """The tokens that end a parsed reply.

        They can differ from the files' end tokens, which include harmony's <|end|>, for example.
        """
        format, added = self.chat_format.format, self._vocabulary.added
        ends = {added[text].id for text in format.ends if text in added}
        # A model with none of the format's own end tokens has no other way to stop.
        inside = self._ids_in(format.markers - set(format.ends)) if ends else set()
        return (self.end_ids - inside) | ends

    @functools.cached_property
    def marker_ids(self) -> set[int]:
        """The added tokens that are part of the format's markers."""
        return self._ids_in(self.chat_format.format.markers)

    @functools.cached_property
    def _hidden_in_markup(self) -> set[int]:
        return self._hidden - self.marker_ids

    def _ids_in(self, markers: Collection[str]) -> set[int]:
        text = "\0".join(markers)
        return {token.id for name, token in self._vocabulary.added.items() if name in text}

    @functools.cached_property
    def _escaper(self) -> SpecialTokenEscaper:
        return SpecialTokenEscaper(self.chat_format, self._vocabulary.added, self._special)

    def _text(self, request: Generation, prompt: RawText | Conversation) -> str:
        if isinstance(prompt, RawText):
            return prompt.text
        return self._escaper.render(request, prompt)

    def _encode_marked(self, text: str, markers: Markers, add_start: bool) -> list[int]:
        parts = markers.split(text)
        written = [self._vocabulary.added[part] for part in parts[1::2]]
        control = {self._vocabulary.added[text].id for text in markers.texts}
        tokens = self._vocabulary.encode("", add_start=True)[:1] if add_start else []
        for place, run in enumerate(parts[::2]):
            before, after = written[max(place - 1, 0) : place], written[place : place + 1]
            run = run.lstrip() if before and before[0].strips_right else run
            run = run.rstrip() if after and after[0].strips_left else run
            for token in self._vocabulary.encode_plain(run, first=not before) if run else ():
                # Both tokenizers match added tokens that aren't flagged special, even when told
                # to match none. Such a token is spelt out byte by byte.
                tokens += self._spelt(token) if token in control else [token]
            tokens += [token.id for token in after]
        return tokens

    def _spelt(self, token: int) -> list[int]:
        spelling = [self._byte_tokens.get(byte, -1) for byte in self.piece(token)]
        unknown = self._vocabulary.added.get(self._vocabulary.named_tokens.get("unk_token", ""))
        return [token] if -1 in spelling or (unknown and unknown.id == token) else spelling

    @functools.cached_property
    def _byte_tokens(self) -> dict[int, int]:
        pieces = ((self._vocabulary.piece(token), token) for token in range(self._vocabulary.size))
        return {piece[0]: token for piece, token in pieces if len(piece) == 1}


def check_ids(tokens: Collection[int], size: int, param: str, holder: str | None = None) -> None:
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < size:
            raise InvalidInput(
                f"{holder or param} holds the token id {token}; this model's run from 0 to "
                f"{size - 1}. POST /tokenize gives a text's ids.",
                param=param,
            )


def empty_prompt(param: str) -> InvalidInput:
    return InvalidInput("The prompt is empty. Send at least one token.", param=param)


def too_long(size: str, limit: int, param: str) -> InvalidInput:
    return InvalidInput(
        f"This model's maximum context length is {limit + 1} tokens, reply included, and the "
        f"prompt has {size}. Shorten it, or serve the model with a larger --context.",
        param=param,
        code="context_length_exceeded",
    )
