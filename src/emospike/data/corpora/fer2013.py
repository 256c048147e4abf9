"""FER2013 as one table of `emotion,pixels,Usage`. Its other form is plain split and class directories."""

from collections.abc import Iterator

import numpy as np

from emospike.data.corpora.rows import Row
from emospike.data.modalities import Modality
from emospike.io.files import get_suffix
from emospike.io.tables import read_table

NAME = "FER2013"
LABELS_BY_CODE: dict[float, str] = dict(
    enumerate(["anger", "disgust", "fear", "happiness", "sadness", "surprise", "neutral"])
)
IMAGE_SIZE = 48
# Each of these tables holds every image.
COMPLETE_TABLE_NAMES = ("fer2013.csv", "icml_face_data.csv")
# In order of preference. Kaggle's download has all of them, and a `test.csv` without labels.
TABLE_NAMES = (*COMPLETE_TABLE_NAMES, "train.csv")


def scan(files: list[str], modality: Modality | None) -> Iterator[Row]:
    """Yield a row for each image in the FER2013 table in `files`. If it is the only file, it may have any name."""
    tables = [path for path in files if get_suffix(path) == ".csv"]
    if len(files) > 1:
        tables = [path for name in TABLE_NAMES for path in tables if path.lower().endswith(name)]
    if not tables:
        return
    path = tables[0]
    for line_number, cells in read_table(path, ["emotion", "pixels"]) or []:
        row: Row = {"path": f"{path}:{line_number}", "uses": [path]}
        try:
            pixels = np.array(cells["pixels"].split(), np.uint8).reshape(IMAGE_SIZE, IMAGE_SIZE)
            row |= {"sample": pixels, "label": LABELS_BY_CODE[float(cells["emotion"])], "split": cells.get("usage")}
        except (ValueError, OverflowError, KeyError):
            row["reason"] = f"needs an emotion from 0 to 6 and {IMAGE_SIZE**2} pixels from 0 to 255"
        yield row
