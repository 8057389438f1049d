"""Records from Parquet files and `datasets`, whose schema says what a stored number means."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow

from .values import ClassName, Record, Records, Struct, numbered

_SHORT_FLOATS = {pyarrow.float32(): np.float32, pyarrow.float16(): np.float16}


def typed_records(records: Iterable[Record], schema: pyarrow.Schema) -> Records:
    """The records with the names of their class labels, and with each float32 as its shortest decimal."""
    stored = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features, row_type = stored.get("info", {}).get("features"), pyarrow.struct(schema)
    return numbered(_decoded(record, row_type, features) for record in records)


def _decoded(value: Any, data_type: pyarrow.DataType, feature: Any) -> Any:
    feature = feature if isinstance(feature, dict) else {}
    if isinstance(value, float) and data_type in _SHORT_FLOATS:
        return float(str(_SHORT_FLOATS[data_type](value)))
    if isinstance(value, int) and feature.get("_type") == "ClassLabel":
        if not 0 <= value < len(feature["names"]):  # -1 stands for a withheld label
            return None
        name = ClassName(feature["names"][value])
        name.number = value
        return name
    if isinstance(value, list) and pyarrow.types.is_map(data_type):
        return {key: _decoded(item, data_type.item_type, None) for key, item in value}
    if isinstance(value, list) and hasattr(data_type, "value_type"):
        return [_decoded(item, data_type.value_type, feature.get("feature")) for item in value]
    if isinstance(value, dict) and pyarrow.types.is_struct(data_type):
        return Struct(
            {field.name: _decoded(value[field.name], field.type, feature.get(field.name)) for field in data_type}
        )
    return value
