"""Holding a reply to labels or to JSON. A constraint gives the tokens that may come next, as one bit for each token."""

import json
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any
from weakref import WeakKeyDictionary

import llguidance.hf
import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par
from transformers import PreTrainedTokenizerBase

_SPACES = r" |\n[ \t]{0,24}"  # between two parts of the JSON. Given more, a model may write little else
_FORMATS = '{"type": "json_object"} or {"type": "json_schema", "json_schema": {"name": "...", "schema": {...}}}'

_vocabularies: WeakKeyDictionary[PreTrainedTokenizerBase, dict[frozenset[int], LLTokenizer]] = WeakKeyDictionary()


class UnconstrainedReplyError(ConnectionError):
    """A vLLM server wrote a reply that breaks its constraint. The message names no address and quotes no reply."""


@dataclass(slots=True)
class Progress:
    """How far a grammar has followed one reply."""

    matcher: LLMatcher | None = None
    read: int = 0  # tokens

    @property
    def failed(self) -> bool:
        """Whether the grammar met a limit of its own, and so ended the reply early."""
        return self.matcher is not None and self.matcher.is_error()


class Constraint(ABC):
    most_tokens: int | None = None  # in a reply, however it is spelt

    @abstractmethod
    def allowed(self, replies: Sequence[list[int]], progress: Sequence[Progress], end_ids: set[int]) -> np.ndarray:
        """`[replies, bytes]`, in which bit i of byte j says whether the token 8j + i may follow that reply."""

    @abstractmethod
    def include(self, reply: list[int], whole: bool) -> bool:
        """Whether a vLLM server's `reply`, without its end token, is allowed. Unless `whole`, it may be cut short."""

    @abstractmethod
    def for_vllm(self) -> dict[str, Any]:
        """Its `structured_outputs`."""

    def check(self, reserved: set[int]) -> None:  # noqa: B027
        """Raise a ValueError if a reply would need one of these tokens."""


@dataclass(frozen=True, eq=False)
class Choices(Constraint):
    """Exactly one of these replies, in the very tokens that training writes. One may be the start of another.

    Args:
        texts: The replies as text, which a vLLM server takes.
        token_ids: The same replies as tokens, without the end token.
        decode: Turns tokens into text. A vLLM server may spell a reply with other tokens, and this recognizes it.
    """

    texts: Sequence[str]
    token_ids: Sequence[Sequence[int]]
    decode: Callable[[list[int]], str] | None = None

    def __post_init__(self) -> None:
        if not self.texts or len(self.texts) != len(self.token_ids) or not all(self.token_ids):
            raise ValueError("Choices needs at least one text, and at least one token id for each text.")
        # At worst a token for each byte, one for a leading space, and the end token.
        object.__setattr__(self, "most_tokens", max(len(text.encode()) for text in self.texts) + 2)

    def allowed(self, replies: Sequence[list[int]], progress: Sequence[Progress], end_ids: set[int]) -> np.ndarray:
        following = [self._trie.get(tuple(reply), {None}) for reply in replies]
        pairs = [(row, i) for row, own in enumerate(following) for n in own for i in (end_ids if n is None else [n])]
        rows, tokens = np.array(pairs).T
        bits = np.zeros((len(replies), tokens.max() // 8 + 1), np.uint8)
        np.bitwise_or.at(bits, (rows, tokens // 8), (1 << tokens % 8).astype(np.uint8))
        return bits

    def include(self, reply: list[int], whole: bool) -> bool:
        following = self._trie.get(tuple(reply), set())
        if None in following or (following and not whole):
            return True
        if self.decode is None:
            return False
        # Some tokenizers put a space before the first word, and a reply that is cut short may end inside a character.
        text, texts = self.decode(reply).lstrip(" "), [choice.lstrip(" ") for choice in self.texts]
        return text in texts if whole else any(choice.startswith(text.rstrip("\ufffd")) for choice in texts)

    def for_vllm(self) -> dict[str, Any]:
        return {"choice": list(self.texts)}

    def check(self, reserved: set[int]) -> None:
        for text, ids in zip(self.texts, self.token_ids, strict=True):
            if not reserved.isdisjoint(ids):
                raise ValueError(f"The choice {text!r} contains an end token or a slot, so it cannot be written.")

    @cached_property
    def _trie(self) -> dict[tuple[int, ...], set[int | None]]:
        """Map each start of a reply to its possible next tokens, with None where a choice is complete."""
        trie: dict[tuple[int, ...], set[int | None]] = defaultdict(set)
        for ids in self.token_ids:
            for length, token in enumerate([*ids, None]):
                trie[tuple(ids[:length])].add(token)
        return trie


class JsonGrammar(Constraint):
    """Any JSON that fits a schema, by llguidance. A schema that it cannot enforce whole is refused."""

    def __init__(self, schema: Mapping[str, Any], tokenizer: PreTrainedTokenizerBase, end_ids: set[int]) -> None:
        if (tokens := vocabulary(tokenizer, end_ids)) is None:
            raise ValueError("response_format needs a tokenizer whose tokens are bytes, or that falls back to bytes.")
        written = json.dumps({**schema, "x-guidance": {"whitespace_pattern": _SPACES}})
        # Some tokenizers begin every reply with a space.
        grammar = LLMatcher.grammar_from_lark(f"start: / ?/ value\nvalue: %json {written}")
        self.schema, self._vocabulary, self._start = schema, tokens, LLMatcher(tokens, grammar, log_level=0)
        if self._start.is_error():
            cause = self._start.get_error().partition("\n")[0].rpartition("compile JSON schema: ")[2]
            raise ValueError(f"response_format has a schema that cannot be enforced: {cause:.200}.")

    def allowed(self, replies: Sequence[list[int]], progress: Sequence[Progress], end_ids: set[int]) -> np.ndarray:
        bits, matchers = allocate_token_bitmask(len(replies), self._vocabulary.vocab_size), []
        for row, (reply, own) in enumerate(zip(replies, progress, strict=True)):
            own.matcher = own.matcher or self._start.deep_copy()
            own.matcher.consume_tokens(reply[own.read :])
            own.read = len(reply)
            matchers.append((own.matcher, row))
        fill_next_token_bitmask_par(_threads(), matchers, bits)
        return bits.view(np.uint8)

    def include(self, reply: list[int], whole: bool) -> bool:
        """Grammar libraries differ in the spacing and the order of keys that they allow, so only the syntax is read."""
        text = self._vocabulary.decode_bytes(reply).strip()
        try:
            json.loads(text)
        except (ValueError, RecursionError):
            return not whole and text[:1] in b'{["-0123456789tfn'
        return True

    def for_vllm(self) -> dict[str, Any]:
        return {"json": self.schema}


def schema_of(response_format: Any) -> Mapping[str, Any] | None:
    """The JSON schema that one of OpenAI's response formats asks for, or None for text."""
    kind = response_format.get("type") if isinstance(response_format, Mapping) else None
    if response_format is None or kind == "text":
        return None
    if kind == "json_object":
        return {"type": "object"}
    named = response_format.get("json_schema") if kind == "json_schema" else None
    if not isinstance(named, Mapping) or not isinstance(named.get("schema"), Mapping):
        raise ValueError(f"response_format must be {_FORMATS}.")
    return named["schema"]


def vocabulary(tokenizer: PreTrainedTokenizerBase, end_ids: set[int]) -> LLTokenizer | None:
    """The bytes of each token, or None if llguidance cannot tell them. It takes about a second at its first use."""
    known, key = _vocabularies.setdefault(tokenizer, {}), frozenset(end_ids)
    if key not in known:
        try:
            known[key] = llguidance.hf.from_tokenizer(tokenizer, eos_token=sorted(end_ids) or None)
        except ValueError:
            return None
    return known[key]


@cache
def _threads() -> LLExecutor:
    return LLExecutor()
