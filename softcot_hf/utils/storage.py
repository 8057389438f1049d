"""Files that survive a kill or a full disk, and the lock on an output folder."""

import errno
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

FORMAT_VERSION = 1
_WRITE_ERRORS = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT, errno.EROFS)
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


def read_json(path: Path) -> dict[str, Any]:
    """Read what `write_json` wrote, and refuse a damaged file or a newer format."""
    try:
        content = json.loads(path.read_bytes())
        version = int(content["format_version"])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged, or was not written by softcot ({error!r}).") from error
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format_version {version}, and this softcot_hf reads up to {FORMAT_VERSION}. Upgrade it."
        )
    return content


def refuse_other_settings(folder: Path, stored: dict[str, Any], settings: dict[str, Any], remedy: str) -> None:
    """Raise if any of the `stored` settings has another value in `settings`."""
    settings = json.loads(json.dumps(settings))
    changed = [
        f"{key} was {stored[key]!r}, now {settings.get(key)!r}" for key in stored if stored[key] != settings.get(key)
    ]
    if changed:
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
