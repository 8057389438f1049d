"""Output folders: what a run was started with, and the samples that an evaluation has finished."""

import errno
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from .migrations import methods_to_answer_again, upgrade_result_settings, upgrade_sample

FORMAT_VERSION = 1
SAMPLES_NAME, SETTINGS_NAME, SUMMARY_NAME = "samples.jsonl", "settings.json", "summary.json"
_FIELDS = {"method", "seed", "id", "gold", "answer", "correct", "chains"}
_WRITE_ERRORS = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT, errno.EROFS)
# tokenizers and safetensors quote Rust's error, and torch.save names its archive writer.
_FAILED_NATIVE_WRITE = re.compile(r"\(os error \d+\)|PytorchStreamWriter|inline_container\.cc")

Sample = dict[str, Any]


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


class ResultFolder:
    """The settings and the samples of one evaluation. What is read from it has today's form."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self._samples = self.path / SAMPLES_NAME

    def header(self) -> dict[str, Any]:
        """`settings`, which decide the results, and `about`, which only describes them."""
        found = [read_json(path) for name in (SETTINGS_NAME, SUMMARY_NAME) if (path := self.path / name).exists()]
        if not found or not {"settings", "about"} <= found[0].keys():
            raise FileNotFoundError(f"{self.path} has no {SETTINGS_NAME} or {SUMMARY_NAME} from `softcot eval`.")
        return {"settings": upgrade_result_settings(found[0]["settings"]), "about": found[0]["about"]}

    def stored_settings(self) -> dict[str, Any]:
        """The settings of the run in this folder. They are empty if there is no run."""
        has_run = any((self.path / name).exists() for name in (SAMPLES_NAME, SETTINGS_NAME, SUMMARY_NAME))
        return self.header()["settings"] if has_run else {}

    def claim(self, settings: dict[str, Any], about: dict[str, Any]) -> None:
        """Start a run here, or check that the one here is the same."""
        outdated: set[str] = set()
        if stored := self.stored_settings():
            wanted = upgrade_result_settings(settings)
            refuse_other_settings(self.path, stored, wanted, "Choose another --output-dir.")
            if outdated := methods_to_answer_again(stored, wanted, self.samples()):
                self.revise(lambda sample: None if sample["method"] in outdated else sample)
        if outdated or not (self.path / SETTINGS_NAME).exists():
            write_json(self.path / SETTINGS_NAME, {"settings": settings, "about": about})

    def samples(self) -> Iterator[Sample]:
        """The finished samples. A last line with no line break was cut short by a kill."""
        if not self._samples.exists():
            return
        with self._samples.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if not line.endswith(b"\n") or not line.strip():
                    continue
                try:
                    sample = json.loads(line)
                except (ValueError, RecursionError):
                    sample = None
                if not isinstance(sample, dict) or not sample.keys() >= _FIELDS:
                    raise ValueError(f"{self._samples}, line {number} is damaged. Delete it, and run eval again.")
                yield upgrade_sample(sample)

    def update_about(self, **about: Any) -> None:
        """Change what describes the run."""
        header = self.header()
        if any(header["about"].get(name) != value for name, value in about.items()):
            write_json(self.path / SETTINGS_NAME, header | {"about": header["about"] | about})

    def revise(self, change: Callable[[Sample], Sample | None]) -> None:
        """Change all the samples or, after an error or a kill, none. Nothing may append meanwhile.

        A sample for which `change` gives None is dropped.
        """
        partial, changed = self.path / f".{SAMPLES_NAME}.partial", False
        try:
            with writing_to(self._samples), partial.open("wb") as file:
                for sample in self.samples():
                    revised = change(sample)
                    changed |= revised != sample
                    if revised is not None:
                        file.write(json.dumps(revised).encode() + b"\n")
            if changed:
                write_json(self.path / SETTINGS_NAME, self.header())  # which may have been in the summary alone
                (self.path / SUMMARY_NAME).unlink(missing_ok=True)
                partial.replace(self._samples)
        finally:
            partial.unlink(missing_ok=True)

    def append(self, sample: Sample) -> None:
        """Safe from several processes at once."""
        with writing_to(self._samples), FileLock(self.path / ".append.lock"), self._samples.open("a+b") as file:
            if file.tell():
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":  # drop the line that a kill cut short
                    file.seek(0)
                    file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
            file.write(json.dumps(sample).encode() + b"\n")
