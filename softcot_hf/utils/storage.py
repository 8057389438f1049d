"""Files that survive a kill or a full disk, and the lock on an output folder."""

import errno
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn
from zipfile import BadZipFile

from filelock import FileLock, Timeout
from safetensors import SafetensorError

FORMAT_VERSION = 1
_WRITE_ERRORS = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT, errno.EROFS)
_READ_ERRORS = (
    *(ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError),
    *(SafetensorError, BadZipFile),
)
# tokenizers and safetensors quote Rust's error, and torch.save names its archive writer.
_FAILED_NATIVE_WRITE = re.compile(r"\(os error \d+\)|PytorchStreamWriter|inline_container\.cc")


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Turn a failed write into one `OSError` that names `path`, whichever library reports it and however."""
    try:
        yield
    except Exception as error:
        from_python = isinstance(error, OSError) and error.errno in _WRITE_ERRORS
        if not from_python and not _FAILED_NATIVE_WRITE.search(str(error)):
            raise
        cause = error.strerror if isinstance(error, OSError) else str(error).partition("\n")[0]
        raise OSError(f"Could not write to {path} ({cause}). Check that there is room and permission.") from error


def write_atomically(path: Path, content: bytes | str) -> None:
    """A kill or a full disk leaves the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
        partial.replace(path)
    except OSError as error:
        raise OSError(f"Could not write {path}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write `content` atomically, with the format's version."""
    text = json.dumps({"format_version": FORMAT_VERSION} | content, indent=2, ensure_ascii=False)
    write_atomically(path, text + "\n")


@contextmanager
def reading(path: Path | str, remedy: str = "Restore it, or choose another --output-dir.") -> Iterator[None]:
    """Turn whatever a damaged file makes its reader raise into one `ValueError` that names it."""
    try:
        yield
    except _READ_ERRORS as error:
        raise ValueError(f"{path} is damaged, or was not written by softcot ({error!r:.200}). {remedy}") from error


def check_types(content: Mapping[str, Any], types: Mapping[str, Any]) -> None:
    """Raise if one of the fields that `content` has is of another type."""
    for name in types.keys() & content.keys():
        if not isinstance(content[name], types[name]):
            raise TypeError(f"{name} is {content[name]!r:.40}")


class StoredSettings(dict[str, Any]):
    """Settings from the file at `path`, which is named if one that is needed is missing."""

    path: Path

    def __missing__(self, name: str) -> NoReturn:
        with reading(self.path):
            raise KeyError(name)


def read_json(path: Path) -> dict[str, Any]:
    """Read what `write_json` wrote, and refuse a damaged file or a newer format."""
    with reading(path):
        content = json.loads(path.read_bytes())
        version = int(content["format_version"])
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format_version {version}, and this softcot_hf reads up to {FORMAT_VERSION}. Upgrade it."
        )
    return content


def digest(settings: dict[str, Any]) -> str:
    """A short hash that stands for these settings."""
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]


def changed_settings(stored: dict[str, Any], settings: dict[str, Any]) -> list[str]:
    """In words, each of the `stored` settings that has another value in `settings`."""
    now = json.loads(json.dumps({key: settings.get(key) for key in stored}))
    return [f"{key} was {old!r:.200}, now {now[key]!r:.200}" for key, old in stored.items() if old != now[key]]


def refuse_other_settings(folder: Path, stored: dict[str, Any], settings: dict[str, Any], remedy: str) -> None:
    if changed := changed_settings(stored, settings):
        if stored.get("data") != settings.get("data") and "data" in stored:
            remedy = f"The rows have changed, or an earlier release read them differently. {remedy}"
        raise ValueError(f"{folder} holds a run with other settings: {'; '.join(changed)}. {remedy}")


@contextmanager
def sole_run(folder: Path) -> Iterator[None]:
    """Make `folder`, and keep a second run out of it. The lock goes when the process does."""
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file. The output needs a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / "_run.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise BlockingIOError(f"Another run is writing to {folder}. Wait for it, or choose another folder.") from None
    try:
        yield
    finally:
        lock.release()
