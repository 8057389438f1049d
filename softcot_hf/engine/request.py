"""What every engine takes and gives."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor
from transformers import PreTrainedModel

from .settings import Settings

DEFAULT_MAX_NEW_TOKENS = 512
DEFAULT_BATCH_SIZE = 64


class UnconstrainedReplyError(ConnectionError):
    """A vLLM server wrote a reply that is none of the choices. The message names no address and quotes no reply."""


@dataclass(frozen=True)
class Choices:
    """The only replies allowed: exactly one of these, then an end token. One may be the start of another.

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

    def allowed(self, reply: Sequence[int], end_ids: set[int]) -> list[int]:
        """The tokens that may follow `reply`. A reply that is over can only end."""
        following = self._trie.get(tuple(reply), {None})
        return [token for token in following if token is not None] + (list(end_ids) if None in following else [])

    def include(self, reply: list[int], whole: bool) -> bool:
        """Whether `reply`, without its end token, spells a choice. Unless it must be `whole`, the start of one does."""
        following = self._trie.get(tuple(reply), set())
        if None in following or (following and not whole):
            return True
        if self.decode is None:
            return False
        # Some tokenizers put a space before the first word, and a reply that is cut short may end inside a character.
        text, texts = self.decode(reply).lstrip(" "), [own.lstrip(" ") for own in self.texts]
        return text in texts if whole else any(own.startswith(text.rstrip("\ufffd")) for own in texts)

    @cached_property
    def _trie(self) -> dict[tuple[int, ...], set[int | None]]:
        """The start of a reply -> its next tokens, with None where a choice is complete."""
        trie: dict[tuple[int, ...], set[int | None]] = defaultdict(set)
        for ids in self.token_ids:
            for length, token in enumerate([*ids, None]):
                trie[tuple(ids[:length])].add(token)
        return trie


@dataclass
class Request:
    """One prompt, and the chains wanted from it.

    Args:
        ids: The prompt's token ids, with `settings.slot_id` for each thought.
        embeds: Gives the prompt's embeddings, `[length, hidden]`. It is called only when the request's turn comes, so
            that waiting requests take no memory, and it may be called more than once.
        seeds: One seed for each chain.
        max_new_tokens: The most tokens that a chain may have, its end token included.
        settings: How tokens are chosen.
        choices: The only replies allowed. Default: any reply.
    """

    ids: list[int]
    embeds: Callable[[], Tensor]
    seeds: Sequence[int]
    max_new_tokens: int
    settings: Settings
    choices: Choices | None = None

    def check(self) -> None:
        """Raise a ValueError if no engine could decode this."""
        if not self.ids or not self.seeds:
            raise ValueError("A request needs at least one token in its prompt, and at least one seed.")
        if self.max_new_tokens < 1:
            raise ValueError(f"max_new_tokens must be at least 1, not {self.max_new_tokens}.")
        if self.choices:
            if not self.settings.end_ids:
                raise ValueError("Holding a reply to choices needs an end token. Set eos_token_id.")
            reserved = {*self.settings.end_ids, self.settings.slot_id}
            for text, ids in zip(self.choices.texts, self.choices.token_ids, strict=True):
                if not reserved.isdisjoint(ids):
                    raise ValueError(f"The choice {text!r} contains an end token or a slot, so it cannot be written.")

    def checked_embeds(self, model: PreTrainedModel) -> Tensor:
        """Call `embeds`, and refuse a result that would spoil the batch that it joins."""
        embeds, shape = self.embeds(), [len(self.ids), model.get_input_embeddings().weight.shape[-1]]
        if list(embeds.shape) != shape:
            raise ValueError(f"The prompt's embeddings must have the shape {shape}, not {list(embeds.shape)}.")
        if not embeds.isfinite().all():
            raise ValueError("The prompt's embeddings contain NaN or infinity. The trained weights may have diverged.")
        return embeds


@dataclass
class Event:
    """News of one chain. An event with an `error` ends its whole request, and no other event of it follows."""

    request_id: int
    chain: int  # an index into the request's seeds
    token_ids: list[int] = field(default_factory=list)  # the tokens written since the chain's last event
    finished: bool = False
    truncated: bool = False  # it ran out of tokens before it ended
    error: Exception | None = None


@dataclass
class Written:
    """A finished chain."""

    token_ids: list[int]  # the new tokens, with the end token if there was one
    truncated: bool  # it ran out of tokens before it ended
