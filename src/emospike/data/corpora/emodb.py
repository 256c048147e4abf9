"""EmoDB: `03a01Fa.wav` is speaker, text, the emotion's German initial, and take."""

from collections.abc import Iterator

from emospike.data.corpora.rows import Row, match_paths
from emospike.data.modalities import Modality

NAME = "EmoDB"
SUBJECT_PATTERN = r"(?<![a-z\d])(\d\d)[ab]\d\d[WLEAFTN][a-z](?![a-z\d])[^/]*$"
LABELS_BY_CODE = {
    "W": "anger",
    "L": "boredom",
    "E": "disgust",
    "A": "fear",
    "F": "happiness",
    "T": "sadness",
    "N": "neutral",
}


def scan(files: list[str], modality: Modality | None) -> Iterator[Row]:
    """Yield a row for each EmoDB file in `files`."""
    for path, match in match_paths(files, r"(\d\d)([ab]\d\d)([WLEAFTN])[a-z]"):
        speaker, text, code = match.groups()
        if path.lower().split("/")[-2:-1] == ["laryngo"]:  # a directory of EmoDB 2.0
            yield {"path": path, "reason": "a laryngogram, not speech"}
        else:
            yield {"path": path, "label": LABELS_BY_CODE[code.upper()], "subject": speaker, "text": text.lower()}
