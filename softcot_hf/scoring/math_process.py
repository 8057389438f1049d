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

TIME_LIMIT = 5.0  # seconds for one comparison

_lock = threading.Lock()
_process: subprocess.Popen[str] | None = None


def verify(gold: str, answer: str) -> bool | None:
    """Whether math-verify finds two LaTeX expressions equal, or None if it takes more than `TIME_LIMIT`."""
    with _lock:
        verdict = ""
        try:
            process = _running()
            assert process.stdin and process.stdout
            print(json.dumps([gold, answer, TIME_LIMIT]), file=process.stdin, flush=True)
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


def _serve() -> None:
    verdicts, sys.stdout = sys.stdout, sys.stderr  # what a library prints must not pass for a verdict
    logging.disable()
    try:
        import math_verify
    except ImportError as error:
        print(error, file=verdicts, flush=True)
        return

    @functools.lru_cache(maxsize=4096)
    def parse(latex: str) -> list[object]:
        return math_verify.parse(f"\\boxed{{{latex}}}", [math_verify.LatexExtractionConfig()], parsing_timeout=None)

    parse("\\frac{1}{x}")  # builds the parser's tables, outside the time limit
    print("ready", file=verdicts, flush=True)
    for line in sys.stdin:
        gold, answer, seconds = json.loads(line)
        faulthandler.dump_traceback_later(seconds, exit=True)  # a watchdog that needs neither the GIL nor the parent
        equal = math_verify.verify(parse(gold), parse(answer), timeout_seconds=None)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(bool(equal)), file=verdicts, flush=True)


if __name__ == "__main__":
    _serve()
