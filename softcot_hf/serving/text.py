"""A reply's text, as its tokens come."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\ufffd"  # what the first bytes of a character decode to


class TextStream:
    """Gives text once it is certain: never half a character, and never what may be the start of a stop string.

    Args:
        decode: Turns token ids into text.
        stops: The text ends before the first of these.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str], stops: Sequence[str] = ()) -> None:
        self.decode, self.stops = decode, stops
        self.stopped = False  # whether a stop string was found
        # A token's text can depend on the token before it, so new tokens are decoded after the last ones read.
        self._read: list[int] = []
        self._unread: list[int] = []
        self._held = ""

    def add(self, token_id: int) -> str:
        """Take a token, and give the text that has become certain."""
        self._unread.append(token_id)
        if not (text := self._unread_text()) or text.endswith(_INCOMPLETE):
            return ""
        self._read, self._unread = self._unread, []
        text = self._until_stop(self._held + text)
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self.stops))
        certain = len(text) if self.stopped else next(starts, len(text))
        self._held = text[certain:]
        return text[:certain]

    def finish(self) -> str:
        """Give what was held back, once there are no more tokens."""
        return self._until_stop(self._held + self._unread_text())

    def _unread_text(self) -> str:
        return self.decode(self._read + self._unread)[len(self.decode(self._read)) :]

    def _until_stop(self, text: str) -> str:
        found = [text.index(stop) for stop in self.stops if stop in text]
        self.stopped = self.stopped or bool(found)
        return text[: min(found, default=None)]
