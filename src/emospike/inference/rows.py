"""Flatten predictions to rows, for tables and CSV."""

from collections.abc import Iterator, Sequence
from typing import Any

from emospike.data.modalities import SPEECH
from emospike.inference.predictions import Label, Prediction
from emospike.inference.predictor import Predictor

_BOX_COLUMNS = ("left", "top", "width", "height")


def flatten_entry(entry: Prediction) -> Iterator[Prediction]:
    """Yield a row with `path` for each face or timeline row of a file's `entry`, or one row if it has neither."""
    faces = [{"face": face_id} | face for face_id, face in enumerate(entry.get("faces", []), 1)]
    for row in faces or entry.get("timeline") or [entry]:
        yield {"path": entry["path"]} | row


def format_prediction_csv(rows: Sequence[Prediction], models: Sequence[Predictor], header: bool = True) -> str:
    """Return `rows` as CSV. The columns depend only on `models`, so all lines of a live run match its header."""
    import pandas as pd

    from emospike.utils.csv_output import format_csv

    modalities = sorted(model.modality_ for model in models)
    classes = get_classes(models)
    columns = list(_create_record({}, modalities, classes))
    records = [_create_record(row, modalities, classes) for row in rows]
    table = pd.DataFrame(records, columns=columns, dtype=object).convert_dtypes()
    text = format_csv(table)
    return text if header else text.removeprefix(format_csv(table[:0]))


def get_classes(models: Sequence[Predictor]) -> list[Label]:
    """Return the union of the classes of `models`, sorted as strings."""
    return sorted({label for model in models for label in model.classes_.tolist()}, key=str)


def _create_record(row: Prediction, modalities: Sequence[str], classes: Sequence[Label]) -> dict[str, Any]:
    """Return the CSV cells of `row` by column name, with None for a missing value."""
    record = {key: row.get(key) for key in ("path", "start", "end", "face")}
    record.update(zip(_BOX_COLUMNS, row.get("box", [None] * 4), strict=True))
    record["label"] = row.get("label")
    record["reason"] = row.get("reason")
    if len(modalities) > 1:
        for modality in modalities:
            record[f"{modality}_label"] = row.get("parts", {}).get(modality, {}).get("label")
    for label in classes:
        record[f"score_{label}"] = row.get("scores", {}).get(label)
    if modalities == [SPEECH]:
        record["channel"] = row.get("channel")
    return record
