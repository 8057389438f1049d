"""From a chain's tokens to its text as they come: whole characters, stop strings, and the thinking apart."""

import re
from collections.abc import Callable, Sequence

from ..utils.thinking import THINKING_BLOCKS

_INCOMPLETE = "\ufffd"  # what the first bytes of a character decode to
_BLOCKS = {"<|channel>thought": "<channel|>"} | THINKING_BLOCKS  # Gemma 4 names its channel after the marker
_HEADERS, _MESSAGE, _MESSAGE_ENDS = ("<|start|>", "<|channel|>"), "<|message|>", ("<|end|>", "<|return|>")  # gpt-oss


class TextStream:
    """Gives text once it is certain: never half a character, and never what may be the start of a stop string.

    The text ends before the first of `stops`. `before` are the tokens that it goes on from.
    """

    def __init__(
        self, decode: Callable[[list[int]], str], stops: Sequence[str] = (), before: Sequence[int] = ()
    ) -> None:
        self.decode, self.stops = decode, stops
        self.stopped = False  # whether a stop string was found
        # A token's text can depend on the token before it, so new tokens are decoded after the last ones read.
        self._read = list(before)
        self._unread: list[int] = []
        self._pending = ""

    def add(self, token_id: int) -> str:
        """Take a token, and give the text that has become certain."""
        self._unread.append(token_id)
        if not (text := self._unread_text()) or text.endswith(_INCOMPLETE):
            return ""
        self._read, self._unread = self._unread, []
        text = self._until_stop(self._pending + text)
        certain = len(text) if self.stopped else _safe_end(text, self.stops)
        self._pending = text[certain:]
        return text[:certain]

    def finish(self) -> str:
        """Give the rest, once there are no more tokens."""
        return self._until_stop(self._pending + self._unread_text())

    def _unread_text(self) -> str:
        return self.decode(self._read + self._unread)[len(self.decode(self._read)) :]

    def _until_stop(self, text: str) -> str:
        found = [text.index(stop) for stop in self.stops if stop in text]
        self.stopped = self.stopped or bool(found)
        return text[: min(found, default=None)]


class ThinkingSplitter:
    """Parts a reply's text into its thinking and its content, and drops the markup between them.

    Only a marker that opens the reply counts, so that the same characters inside an answer stay text. `opened` is
    the end of a prompt that leaves a thinking block open.
    """

    def __init__(self, opened: str = "") -> None:
        self._part, self._ends = "opening", tuple[str, ...]()  # what is being read, and the markers that would end it
        self._pending, self._is_fresh = opened, False  # fresh until the part has more than white space

    def add(self, text: str, last: bool = False) -> tuple[str, str]:
        """Take more text. Give the thinking and the content that are now certain, or with `last`, all that is left."""
        self._pending += text
        found = {"thinking": "", "content": "", "header": ""}
        while self._part != "opening" or self._open(last):
            self._pending = self._pending.lstrip() if self._is_fresh else self._pending
            end = re.search("|".join(map(re.escape, self._ends)), self._pending) if self._ends else None
            if self._part == "header" and not end:
                break
            certain = self._pending[: end.start() if end else None if last else _safe_end(self._pending, self._ends)]
            certain = certain.rstrip() if self._part == "thinking" else certain
            found[self._part] += certain
            self._is_fresh &= not certain
            self._pending = self._pending[end.end() if end else len(certain) :]
            if not end:
                break
            if end[0] == _MESSAGE:
                self._begin("content" if "final" in certain else "thinking", *_MESSAGE_ENDS)
            else:
                self._begin(*(("header", _MESSAGE) if end[0] in _MESSAGE_ENDS else ("content",)))
        return found["thinking"], found["content"]

    def _open(self, last: bool) -> bool:
        """Tell from the reply's start whether it thinks. Gives False if that cannot be told yet."""
        start, markers = self._pending.lstrip(), (*_BLOCKS, *_HEADERS)
        if not last and any(marker.startswith(start) and marker != start for marker in markers):
            return False
        if marker := next((marker for marker in markers if start.startswith(marker)), None):
            self._pending = start.removeprefix(marker)
            self._begin(*(("thinking", _BLOCKS[marker]) if marker in _BLOCKS else ("header", _MESSAGE)))
        else:
            self._part = "content"
        return True

    def _begin(self, part: str, *ends: str) -> None:
        self._part, self._ends, self._is_fresh = part, ends, True


def _safe_end(text: str, markers: Sequence[str]) -> int:
    """The length of `text` without any end that may be the start of a marker."""
    first = max(len(text) - max(map(len, markers), default=0), 0)
    starts = (at for at in range(first, len(text)) if any(marker.startswith(text[at:]) for marker in markers))
    return next(starts, len(text))
