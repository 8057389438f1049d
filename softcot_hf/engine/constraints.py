"""Constraining a reply to labels or to JSON. A constraint gives the tokens that may come next, as one bit for each."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import llguidance.hf
import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par
from transformers import PreTrainedTokenizerBase

from .json_schema import MAX_VALUES, ReplyValidator, SchemaError, with_exact_numbers

_SPACES = r" |\n[ \t]{0,24}"  # between two parts of the JSON. Given more, a model may write little else
_LIMITS = LLParserLimits(max_items_in_row=4 * MAX_VALUES, verbose_errors=False)  # an optional key takes four items

_threads = cache(LLExecutor)  # started at their first use
_Trie = dict[int | None, "_Trie"]  # each token that may come next, with None where a choice is complete
_vocabularies: WeakKeyDictionary[Any, dict[frozenset[int], LLTokenizer | None]] = WeakKeyDictionary()


class UnconstrainedReplyError(ConnectionError):
    """A vLLM server wrote a reply that breaks its constraint. The message names no address and quotes no reply."""


@dataclass(slots=True)
class Progress:
    """How far the choice of tokens has followed one reply."""

    matcher: LLMatcher | None = None
    read: int = 0  # tokens
    error: Exception | None = None  # why the reply cannot go on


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


@dataclass(eq=False)
class Choices(Constraint):
    """Exactly one of these replies, in the very tokens that training writes. One may be the start of another."""

    texts: Sequence[str]  # which a vLLM server takes
    token_ids: Sequence[Sequence[int]]  # without the end token
    decode: Callable[[list[int]], str] | None = None  # recognizes a reply that a vLLM server spells with other tokens

    def __post_init__(self) -> None:
        if not self.texts or len(self.texts) != len(self.token_ids) or not all(self.token_ids):
            raise ValueError("Choices needs at least one text, and at least one token id for each text.")
        # At worst a token for each byte, one for a leading space, and the end token.
        self.most_tokens = max(len(text.encode()) for text in self.texts) + 2
        self._trie: _Trie = {}
        for ids in self.token_ids:
            node = self._trie
            for token in [*ids, None]:
                node = node.setdefault(token, {})

    def allowed(self, replies: Sequence[list[int]], progress: Sequence[Progress], end_ids: set[int]) -> np.ndarray:
        pairs = []
        for row, reply in enumerate(replies):
            for token in self._following(reply) or [None]:
                pairs += [(row, end) for end in end_ids] if token is None else [(row, token)]
        rows, tokens = np.array(pairs).T
        bits = np.zeros((len(replies), tokens.max() // 8 + 1), np.uint8)
        np.bitwise_or.at(bits, (rows, tokens // 8), (1 << tokens % 8).astype(np.uint8))
        return bits

    def include(self, reply: list[int], whole: bool) -> bool:
        following = self._following(reply)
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

    def _following(self, reply: list[int]) -> _Trie:
        node = self._trie
        for token in reply:
            node = node.get(token, {})
        return node


class JsonGrammar(Constraint):
    """Any JSON that fits a schema, by llguidance. A schema that it cannot enforce whole is refused."""

    def __init__(self, schema: Mapping[str, Any], tokenizer: PreTrainedTokenizerBase, end_ids: set[int]) -> None:
        if (tokens := vocabulary(tokenizer, end_ids)) is None:
            raise ValueError("response_format needs a tokenizer whose tokens are bytes, or that falls back to bytes.")
        adapted = json.loads(json.dumps(schema), object_hook=with_exact_numbers)
        written = json.dumps({**adapted, "x-guidance": {"whitespace_pattern": _SPACES}}, ensure_ascii=False)
        # llguidance spells text that the schema fixes as the tokenizer would, which may be with a special token.
        unescaped = written.replace("\\", "")
        options = json.dumps({"no_forcing": any(token in unescaped for token in tokenizer.get_added_vocab())})
        # Some tokenizers begin every reply with a space.
        grammar = LLMatcher.grammar_from_lark(f"%llguidance {options}\nstart: / ?/ value\nvalue: %json {written}")
        self._start = LLMatcher(tokens, grammar, log_level=0, limits=_LIMITS)
        if self._start.is_error():
            raise SchemaError(_cause(self._start))
        self.schema, self.validator, self._vocabulary = schema, ReplyValidator(schema), tokens

    def allowed(self, replies: Sequence[list[int]], progress: Sequence[Progress], end_ids: set[int]) -> np.ndarray:
        bits, matchers = allocate_token_bitmask(len(replies), self._vocabulary.vocab_size), []
        for row, (reply, own) in enumerate(zip(replies, progress, strict=True)):
            own.matcher = own.matcher or self._start.deep_copy()
            own.matcher.consume_tokens(reply[own.read :])
            own.read = len(reply)
            matchers.append((own.matcher, row))
        fill_next_token_bitmask_par(_threads(), matchers, bits)
        for matcher, row in matchers:
            if matcher.is_error():
                progress[row].error = SchemaError(f"it is too wide or too complex to write ({_cause(matcher)})")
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


def _cause(matcher: LLMatcher) -> str:
    return matcher.get_error().partition("\n")[0].rpartition("compile JSON schema: ")[2].partition("; consider")[0]


def vocabulary(tokenizer: PreTrainedTokenizerBase, end_ids: set[int]) -> LLTokenizer | None:
    """The bytes of each token, or None if llguidance cannot tell them. It takes about a second at its first use."""
    known, key = _vocabularies.setdefault(tokenizer, {}), frozenset(end_ids)
    if key not in known:
        try:
            known[key] = llguidance.hf.from_tokenizer(tokenizer, eos_token=sorted(end_ids) or None)
        except ValueError:
            known[key] = None
    return known[key]
