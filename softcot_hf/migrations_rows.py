"""The rows of a run that an earlier release began."""

from .data.rows import Row
from .data.source import DataSource, rows_fingerprint
from .data.values import warn
from .scoring import KINDS


def rows_of_stored_run(
    source: DataSource, split: str, fingerprint: str | None, limit: int | None = None, keep_columns: bool = False
) -> list[Row]:
    """Read a split for a folder that may have been begun by an earlier release.

    Such a folder goes on under the kind that it began with, and with only the columns that it began with.

    Args:
        split: As in `rows`.
        fingerprint: The `rows_fingerprint` that the folder holds, or None for a new folder.
        limit: How many of the first rows the fingerprint covers. Default: all.
        keep_columns: As in `rows`.

    Returns:
        All the split's rows: those that match the fingerprint, or else what `rows` gives.
    """
    rows = source.rows(split, keep_columns)
    if fingerprint is None or keep_columns or rows_fingerprint(rows[:limit]) == fingerprint:
        return rows
    if begun := _matching(source, rows, fingerprint, limit):
        return begun
    for reading in ({"sort_labels": False}, {"only_named": True}):
        try:
            earlier = source._part(source._table(split, source.kind, **reading).rows, split)
        except ValueError:
            continue
        if begun := _matching(source, earlier, fingerprint, limit):
            how = "only the named columns" if "only_named" in reading else "the labels"
            warn(
                f"This folder was begun with {how} of {source.name}, as they stand, and goes on so. "
                "Use a new folder to read the data as it is read today."
            )
            return begun
    return rows


def _matching(source: DataSource, rows: list[Row], fingerprint: str, limit: int | None) -> list[Row] | None:
    for kind in [source.kind] if source.kind else KINDS:
        candidates = [row | {"kind": kind} for row in rows]
        if rows_fingerprint(candidates[:limit]) == fingerprint:
            return candidates
    return None
