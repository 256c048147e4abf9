"""JAFFE: `KA.AN1.39.tiff` is subject, emotion with take, and a running number."""

from collections.abc import Iterator

from emospike.data.corpora.rows import Row, match_paths
from emospike.data.modalities import Modality

NAME = "JAFFE"
SUBJECT_PATTERN = r"(?<![a-z])([A-Z]{2})\.(?:AN|DI|FE|HA|NE|SA|SU)\d\.\d[^/]*$"
LABELS_BY_CODE = {
    "AN": "anger",
    "DI": "disgust",
    "FE": "fear",
    "HA": "happiness",
    "NE": "neutral",
    "SA": "sadness",
    "SU": "surprise",
}


def scan(files: list[str], modality: Modality | None) -> Iterator[Row]:
    """Yield a row for each JAFFE image in `files`."""
    for path, match in match_paths(files, rf"([A-Z]{{2}})\.({'|'.join(LABELS_BY_CODE)})\d\.\d+"):
        subject, code = match.groups()
        yield {"path": path, "label": LABELS_BY_CODE[code.upper()], "subject": subject.upper()}
