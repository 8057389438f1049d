"""Sources that may have several splits: folders, the Hub, and data sets in memory."""

import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from .files import SUFFIXES, check_unpacked_size, file_format, read_records, typed_records
from .values import Records, numbered

_SPLIT_WORDS = {
    "train": "train|training",
    "test": "test|testing|eval|evaluation",
    "validation": "validation|valid|val|dev",
}
_PART_NUMBER = re.compile(r"(?<=-of-\d{5})-[0-9a-f]+|(?<![v\d])\d+")  # the Hub may add a hash; v2 is a version
_NOT_DATA = ("dataset_info.json", "dataset_infos.json")


class MissingSplitError(ValueError):
    """The source has no such split."""


def memory_records(data: Any, split: str, source: str) -> Records:
    """The records of a list or a `Dataset`, or of one split of a `DatasetDict`."""
    if isinstance(data, Mapping):
        data = data[_stored_split(split, data, source)]
    if isinstance(data, Sequence) and not isinstance(data, str | bytes):
        return numbered(data)
    from datasets import Dataset

    if not isinstance(data, Dataset):
        raise ValueError(f"Data must be a name, a path, a Dataset or a list of dicts, not a {type(data).__name__}.")
    return typed_records(data.with_format(None), data.features.arrow_schema)


def load_from_hub(name: str, config: str | None, failure: str) -> Mapping[str, Any]:
    """The splits that `datasets` loads. `failure` opens the message if it cannot."""
    import datasets

    try:
        return datasets.load_dataset(name, config)
    except Exception as error:  # its HTTP client and its file parsers each have errors of their own
        cause = error.__cause__ if isinstance(error, datasets.exceptions.DatasetGenerationError) else error
        reason = " ".join(str(cause).split())[:400]
        if isinstance(error, ValueError) and "config" in reason.lower():
            raise ValueError(f"{name} needs the name of one of its configs as --subset. ({reason})") from error
        raise OSError(f"{failure} ({reason})") from error


def folder_records(folder: Path, split: str, subset: str | None, columns: Sequence[str]) -> Records:
    """The records of a `save_to_disk` folder, of a copy of a Hub repository, or of a folder of files."""
    if _has_configs(folder):
        for file in _data_files(folder / (subset or "")):
            check_unpacked_size(file)
        return memory_records(load_from_hub(str(folder), subset, f"Cannot read {folder}."), split, str(folder))
    if subset is not None and not (folder := folder / subset).is_dir():
        raise FileNotFoundError(f"There is no folder {folder} for the subset {subset!r}.")
    if _is_saved(folder):
        from datasets import load_from_disk

        for file in folder.rglob("*.arrow"):
            check_unpacked_size(file)
        try:
            saved = load_from_disk(str(folder))
        except (OSError, ValueError, KeyError) as error:
            raise ValueError(f"{folder} is not a readable saved data set: {' '.join(str(error).split())}") from error
        return memory_records(saved, split, str(folder))
    if not (files := _data_files(folder)):
        raise FileNotFoundError(f"{folder} holds no data file ({', '.join(SUFFIXES)}) and no saved data set.")
    if splits := _split_files(folder, files):
        files = splits[_stored_split(split, splits, str(folder))]
    if len({file_format(file) for file in files}) > 1:
        raise ValueError(f"{folder} holds {split} files of several formats, such as {files[0].name}. Name one file.")
    names = {_PART_NUMBER.sub("", file.name) for file in files if file.parent.name not in _SPLIT_WORDS}
    if len(names) > 1:
        raise ValueError(
            f"{folder} holds files that may not belong together: {', '.join(file.name for file in files[:10])}. "
            f"Name one file, or move those that are one split into {folder / split}."
        )
    return (
        (f"{file.relative_to(folder)}, {where}", record)
        for file in files
        for where, record in read_records(file, *columns)
    )


def has_splits(folder: Path, subset: str | None) -> bool:
    if _has_configs(folder):
        return True
    folder /= subset or ""
    if _is_saved(folder):
        return (folder / "dataset_dict.json").is_file()
    return bool(_split_files(folder, _data_files(folder)))


def _stored_split(split: str, stored: Collection[str], source: str) -> str:
    if split in stored:
        return split
    if split == "test" and "validation" in stored:
        warnings.warn(f"{source} has no test split, so its validation split is the test.", stacklevel=1)
        return "validation"
    raise MissingSplitError(f"{source} has no {split} split. It has: {', '.join(map(str, stored))}.")


def _has_configs(folder: Path) -> bool:
    card = folder / "README.md"
    return card.is_file() and b"\nconfigs:" in card.read_bytes()


def _is_saved(folder: Path) -> bool:
    is_dataset = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return is_dataset or (folder / "dataset_dict.json").is_file()


def _data_files(folder: Path) -> list[Path]:
    """The files in the folder, in `data/`, and in folders named for a split."""
    inner = [parent / name for parent in (folder, folder / "data") for name in ("", *_SPLIT_WORDS)]
    files = sorted(file for parent in inner if parent.is_dir() for file in parent.iterdir() if file.is_file())
    return [
        file
        for file in files
        if file_format(file) in SUFFIXES and file.name not in _NOT_DATA and not file.name.startswith((".", "~$"))
    ]


def _split_files(folder: Path, files: list[Path]) -> dict[str, list[Path]]:
    """Each split's files. `train.csv` stands alone, whatever `train_old.csv` lies beside it."""
    splits: dict[str, list[Path]] = {}
    for split, words in _SPLIT_WORDS.items():
        named = [
            file for file in files if re.search(rf"(?<![a-z])({words})(?![a-z])", str(file.relative_to(folder)).lower())
        ]
        if named:
            splits[split] = [file for file in named if file.name.lower().partition(".")[0] == split] or named
    return splits
