"""math-verify in a process of its own, which ends itself when a comparison takes too long.

math-verify's own limit is a signal, which works only on the main thread and cannot stop one long multiplication. This
file is also that process's script, so it imports nothing from the package: the process starts without torch.
"""

import atexit
import contextlib
import faulthandler
import functools
import json
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from random import Random
from typing import Any

TIME_LIMIT = 5.0  # seconds for one comparison

_lock = threading.Lock()
_process: subprocess.Popen[str] | None = None


def verify(gold: str, answer: str) -> bool | None:
    """Whether math-verify finds two LaTeX expressions equal, or None if it takes more than `TIME_LIMIT`."""
    return _ask(gold, answer)


def value_keys(expression: str) -> list[str] | None:
    """Keys of which equal expressions share one, and different ones seldom do. None if that takes too long."""
    return _ask(expression)


def number_key(number: complex) -> str:
    """Rounded as a comparison rounds a decimal: to six places, unless the number is tiny."""
    return " ".join(f"{round(x, 6) + 0:.12g}" if abs(x) > 1e-3 else f"{x + 0:.3g}" for x in (number.real, number.imag))


def _ask(*expressions: str) -> Any:
    with _lock:
        verdict = ""
        try:
            process = _running()
            assert process.stdin and process.stdout
            print(json.dumps([TIME_LIMIT, *expressions]), file=process.stdin, flush=True)
            verdict = process.stdout.readline()
        finally:
            if not verdict:  # also after an interrupt, or the next caller would read this verdict
                _stop()
        return json.loads(verdict) if verdict else None


def _running() -> subprocess.Popen[str]:
    global _process
    if _process is None or _process.poll() is not None:
        _stop()
        # -P keeps this folder, with its json.py and math.py, off the module path.
        command, pipe = [sys.executable, "-P", __file__], subprocess.PIPE
        _process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, encoding="utf-8")
        assert _process.stdout
        if (greeting := _process.stdout.readline().strip()) != "ready":
            raise OSError(f"The kind math needs math-verify, which did not start: {greeting or 'its process ended'}.")
    return _process


@atexit.register
def _stop() -> None:
    global _process
    if _process is not None:
        with contextlib.suppress(BrokenPipeError), _process:
            _process.kill()
        _process = None


def _forget() -> None:
    """A forked child must not share its parent's pipes."""
    global _lock, _process
    _lock, _process = threading.Lock(), None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)


def _same_number(roughly_equal: Callable[..., bool], first: Any, second: Any, *precision: int) -> bool:
    """In place of math-verify's `roughly_equal`, which rounds to six places and so finds all small numbers equal.

    A decimal is exact, unless the other number has no finite decimal. Then it must be within one part in 10,000 too.
    """
    import sympy

    pair = first, second
    if not all(isinstance(own, sympy.Expr) and not own.is_Matrix for own in pair):
        return roughly_equal(first, second, *precision)  # which compares a matrix's entries by this function
    has_decimal = any(own.has(sympy.Float) for own in pair)
    if not has_decimal and any(own.has(sympy.UnevaluatedExpr) for own in pair) and all(own.is_number for own in pair):
        return roughly_equal(first, second, *precision)  # 9% is also 9
    try:
        exact = [own.xreplace({f: sympy.Rational(str(f)) for f in own.atoms(sympy.Float)}).doit() for own in pair]
        difference = exact[0] - exact[1]
        if difference == 0:
            return True
        if not roughly_equal(first, second, *precision):
            return has_decimal and sympy.expand(difference) == 0
        is_finite = [own.is_Rational and 10 ** own.q.bit_length() % own.q == 0 for own in exact]
        if has_decimal and difference.is_number and not all(is_finite):
            return bool(abs(difference.evalf()) <= abs(exact[0].evalf()) / 10_000)
        return bool(difference.equals(0))
    except Exception:  # sympy raises errors of many types, and math-verify goes on to compare the symbols
        return False


def _keys(parsed: Any) -> list[str]:
    """`value_keys` of what math-verify parsed."""
    import sympy

    def value(expression: Any, point: int = 0) -> complex:
        values = {symbol: Random(f"{point}{symbol}".lower()).uniform(1, 2) for symbol in expression.free_symbols}
        return complex(expression.xreplace(values).doit().evalf(chop=1e-200))

    with contextlib.suppress(Exception):  # sympy raises errors of many types
        if isinstance(parsed, sympy.Eq):  # the ratio is that of any multiple of the equation, and x = 5 is also 5
            difference = parsed.lhs - parsed.rhs
            return [number_key(value(difference) / value(difference, 1)), *_keys(parsed.rhs)]
        if isinstance(parsed, sympy.And) and isinstance(parsed.args[0], sympy.Eq):
            return [key for equation in parsed.args for key in _keys(equation)]
        if isinstance(parsed, sympy.And | sympy.Rel):  # 1 < x < 2 is also an interval
            return _keys(parsed.as_set())
        if isinstance(parsed, sympy.Set | sympy.Tuple | sympy.MatrixBase):
            items = parsed if isinstance(parsed, sympy.MatrixBase) else parsed.args
            return [", ".join(sorted({_keys(item)[-1] for item in items} - {""}))]
        number = value(parsed)
        return [number_key(100 * number)] * parsed.has(sympy.UnevaluatedExpr) + [number_key(number)]  # 9% is also 9
    return [""]


def _serve() -> None:
    verdicts, sys.stdout = sys.stdout, sys.stderr  # what a library prints must not pass for a verdict
    logging.disable()
    try:
        import math_verify
    except ImportError as error:
        print(error, file=verdicts, flush=True)
        return

    grader = math_verify.grader  # its tolerance has no setting but a number of places
    grader.sympy_numeric_eq = functools.partial(_same_number, grader.sympy_numeric_eq)
    config = math_verify.LatexExtractionConfig()
    # Its units include m, h, t and ab, which are variables too.
    config = replace(config, normalization_config=replace(config.normalization_config, units=False))

    @functools.lru_cache(maxsize=4096)
    def parse(latex: str) -> list[object]:
        return math_verify.parse(f"\\boxed{{{latex}}}", [config], parsing_timeout=None)

    parse("\\frac{1}{x}")  # builds the parser's tables, outside the time limit
    print("ready", file=verdicts, flush=True)
    for line in sys.stdin:
        seconds, *expressions = json.loads(line)
        faulthandler.dump_traceback_later(seconds, exit=True)  # a watchdog that needs neither the GIL nor the parent
        first, *second = map(parse, expressions)
        found = math_verify.verify(first, *second, timeout_seconds=None) if second else _keys(next(iter(first), None))
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(found if isinstance(found, list) else bool(found)), file=verdicts, flush=True)


if __name__ == "__main__":
    _serve()
