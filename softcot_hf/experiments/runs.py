"""What `softcot demo` passes to `run_text`."""

from collections import namedtuple

Run = namedtuple("Run", "folder summary title")
