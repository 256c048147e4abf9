"""Annotators' votes, which a dataset's table holds in one `votes_CLASS` column for each class."""

from typing import TYPE_CHECKING

import numpy as np

from emospike.data.labels import get_label_key, is_missing
from emospike.errors import EmospikeError

if TYPE_CHECKING:
    import pandas as pd

COLUMN_PREFIX = "votes_"


def list_vote_columns(table: "pd.DataFrame") -> list[str]:
    """Return the names of the columns of `table` that hold votes. A space may stand for the prefix's underscore."""
    return [column for column in table.columns if column.lower().replace(" ", "_").startswith(COLUMN_PREFIX)]


def get_votes(table: "pd.DataFrame") -> np.ndarray | None:
    """Return the (samples, sorted classes) votes in `table`, or None if it has a column for none of its classes.

    A row whose `label` is not among its most voted classes has no votes, so an edited label is never overruled.
    """
    columns_by_key = {get_label_key(column[len(COLUMN_PREFIX) :]): column for column in list_vote_columns(table)}
    classes, targets = np.unique(table["label"].to_numpy(str), return_inverse=True)
    columns = [columns_by_key.get(get_label_key(label)) for label in classes]
    if not any(columns):
        return None
    votes = np.column_stack([_parse_counts(table[column]) if column else np.zeros(len(table)) for column in columns])
    supports_label = votes[np.arange(len(votes)), targets] == votes.max(axis=1)
    return votes * supports_label[:, None]


def _parse_counts(cells: "pd.Series") -> np.ndarray:
    """Return `cells` as numbers. A missing value is 0."""
    import pandas as pd  # prediction imports this module, and has no use for pandas

    texts = cells.astype(str).fillna("")
    counts = pd.to_numeric(texts.mask(texts.map(is_missing), "0"), errors="coerce").to_numpy(float)
    is_invalid = ~np.isfinite(counts) | (counts < 0)
    if is_invalid.any():
        raise EmospikeError(f"column {cells.name}: '{cells[is_invalid].iloc[0]}' is not a number of votes")
    return counts


def normalize_votes(votes: object, targets: np.ndarray, class_count: int) -> np.ndarray:
    """Return each row of the (samples, classes) `votes` as fractions. A row of zeros becomes its target."""
    counts = np.asarray(votes, float)
    expected_shape = len(targets), class_count
    if counts.shape != expected_shape:
        raise EmospikeError(f"votes has shape {counts.shape}, but (samples, classes) is {expected_shape}")
    if not np.isfinite(counts).all() or (counts < 0).any():
        raise EmospikeError("votes must be finite and not negative")
    counts = np.where(counts.any(axis=1, keepdims=True), counts, np.eye(class_count)[targets])
    return counts / counts.sum(axis=1, keepdims=True)
