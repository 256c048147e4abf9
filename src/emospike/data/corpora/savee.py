"""SAVEE: `DC/sa03.wav`, or `DC_sa03.wav`, is speaker, emotion and sentence."""

from collections.abc import Iterator

from emospike.data.corpora.rows import Row, deduplicate_takes, match_paths
from emospike.data.modalities import Modality
from emospike.io.files import get_file_kind

NAME = "SAVEE"
SUBJECT_PATTERN = r"(?<![a-z])(DC|JE|JK|KL)[/_](?:a|d|f|h|n|sa|su)\d+[^/]*$"
LABELS_BY_CODE = {
    "a": "anger",
    "d": "disgust",
    "f": "fear",
    "h": "happiness",
    "n": "neutral",
    "sa": "sadness",
    "su": "surprise",
}


def scan(files: list[str], modality: Modality | None) -> Iterator[Row]:
    """Yield a row for each SAVEE recording in `files`, preferring video if `modality` is visual, otherwise audio."""
    # A take is distributed as audio and as video, with annotation files of the same name.
    preferred_kinds = ["video", "audio"] if modality and modality.is_visual else ["audio", "video"]
    matches = list(match_paths(files, rf"(DC|JE|JK|KL)[/_]({'|'.join(LABELS_BY_CODE)})(\d+)"))
    rows = []
    for kind in preferred_kinds:
        rows += [_create_row(path, *match.groups()) for path, match in matches if get_file_kind(path) == kind]
    return deduplicate_takes(rows)


def _create_row(path: str, speaker: str, code: str, sentence: str) -> Row:
    return {"path": path, "label": LABELS_BY_CODE[code.lower()], "subject": speaker.upper(), "sentence": int(sentence)}
