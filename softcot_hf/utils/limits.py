"""The limits on what users give, which are checked before any work is done."""

MAX_TEXT_CHARACTERS = 1_000_000


def check_text(text: str, what: str) -> None:
    """Refuse text that is past the limit, or that no tokenizer can encode. `what` is its name in the message."""
    if len(text) > MAX_TEXT_CHARACTERS:
        raise ValueError(f"{what} has {len(text):,} characters, and the limit is {MAX_TEXT_CHARACTERS:,}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{what} holds half of a character (the lone surrogate {text[error.start]!a}) "
            f"at position {error.start + 1}. Remove it."
        ) from None
