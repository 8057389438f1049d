"""Finding a word problem's rationale from its answer: a few steps of arithmetic on the numbers in the question."""

import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from math import gcd, lcm

from text_to_num import alpha2digit

from ...scoring import make_scorer

MAX_NUMBERS = 4  # with more, some equation gives almost any answer by chance

_NUMBER = re.compile(r"(?<![\w.])(?:\d{1,3}(?:,\d{3}){1,3}|\d{1,12})(?:\.\d{1,6})?(?!\d|st\b|nd\b|rd\b|th\b)")
_WORDS = {"twice": 2, "double": 2, "half": 2, "thrice": 3, "triple": 3, "dozen": 12}
_WORD = re.compile(rf"\b({'|'.join(_WORDS)})\b", re.IGNORECASE)
# Without such a word, a common factor or multiple is more likely a difference or a product.
_COMMON = {
    "GCD": (gcd, re.compile(r"\b(greatest|largest|biggest|longest|maximum)\b", re.IGNORECASE)),
    "LCM": (lcm, re.compile(r"\b(least|smallest|fewest|shortest|minimum|again|both)\b", re.IGNORECASE)),
}
_NAMES = {
    "remainder": "remainder",
    "GCD": "GCD",
    "LCM": "LCM",
    "+": "add",
    "-": "subtract",
    "*": "multiply",
    "/": "divide",
}

Step = tuple[Decimal, str]  # a result, and the line that gives it


def find_equations(question: str, answer: str) -> str | None:
    """Lines such as `7 * 3 = 21` that lead from the question's numbers to `answer`, or None.

    Each line goes on from the one before, and no number is used twice. Lines that use every number are preferred, and
    then the fewest lines. They may be right by chance: nothing checks what the numbers mean.
    """
    numbers, written = _numbers(question), make_scorer("number").read_gold(answer)
    if not written or "/" in written:
        return None
    # "One" is often no quantity: "each one", "one day".
    choices = (own for own in ([n for n in numbers if n != 1], numbers) if 2 <= len(own) <= MAX_NUMBERS)
    return next((lines for own in choices for lines in _ways(own, Decimal(written), question)), None)


def operations(equations: str) -> list[str]:
    """Name the operation of each line in one word."""
    return [next(name for sign, name in _NAMES.items() if sign in line) for line in equations.split("\n")]


def _ways(numbers: Sequence[Decimal], goal: Decimal, question: str) -> Iterator[str]:
    whole = [int(number) for number in numbers] if all(number % 1 == 0 and number > 1 for number in numbers) else []
    for name, (common, cue) in _COMMON.items():
        if whole and cue.search(question) and common(*whole) == goal:
            yield f"{name}({', '.join(map(str, whole))}) = {common(*whole)}"
    for count in (len(numbers) - 1, *range(1, len(numbers) - 1)):
        yield from _plain(numbers, goal, count)
    if len(whole) == 2:
        quotient, remainder = divmod(max(whole), min(whole))
        if remainder and goal in (quotient, quotient + 1, remainder):
            yield f"{max(whole)} / {min(whole)} = {quotient} remainder {remainder}"


def _numbers(question: str) -> list[Decimal]:
    text = _WORD.sub(lambda word: str(_WORDS[word[1].casefold()]), alpha2digit(question, "en", 0))
    return [Decimal(number.replace(",", "")) for number in _NUMBER.findall(text)]


def _plain(numbers: Sequence[Decimal], goal: Decimal, count: int) -> Iterator[str]:
    """Every way to `goal` in `count` lines, those that follow the question's order first."""

    def go_on(value: Decimal, left: Sequence[Decimal], lines: list[str], start: int = 0) -> Iterator[str]:
        if len(lines) == count:
            if value == goal:
                yield "\n".join(lines)
            return
        if lines and value in (goal, *numbers):  # going round in a circle
            return
        for i in range(start, len(left)):
            for result, line in _steps(value, left[i]):
                yield from go_on(result, [*left[:i], *left[i + 1 :]], [*lines, line])

    for i, first in enumerate(numbers):
        yield from go_on(first, [*numbers[:i], *numbers[i + 1 :]], [], start=i)


def _steps(a: Decimal, b: Decimal) -> Iterator[Step]:
    """The steps that change something, and give a number of at least 0 with a few decimals at most."""
    if not (a and b):
        return
    results = [(a, "+", b, a + b), (max(a, b), "-", min(a, b), abs(a - b))]
    if 1 not in (a, b):
        results += [(a, "*", b, a * b), (a, "/", b, a / b), (b, "/", a, b / a)]
    for left, sign, right, result in results:
        if sign != "/" or result * 100 == (result * 100).to_integral_value():
            yield result, f"{left:f} {sign} {right:f} = {result.normalize():f}"
