"""TESS: `OAF_back_angry.wav` is actress (older or younger), word and emotion. Its directory names are inconsistent."""

from collections.abc import Iterator

from emospike.data.corpora.rows import Row, deduplicate_takes, match_paths
from emospike.data.labels import EMOTIONS
from emospike.data.modalities import Modality

NAME = "TESS"
SUBJECT_PATTERN = r"(?<![a-z])([OY]AF)_[^/]+$"
LABELS_BY_SPELLING = EMOTIONS | dict.fromkeys(["ps", "pleasant_surprise", "pleasant_surprised"], "surprise")


def scan(files: list[str], modality: Modality | None) -> Iterator[Row]:
    """Yield a row for each TESS file in `files`. Of several copies of a take, the shortest path is the sample."""
    # One file's name starts with `OA_`.
    matches = match_paths(files, rf"([OY]A)F?_([^/_]+)_({'|'.join(LABELS_BY_SPELLING)})")
    shortest_first = sorted(matches, key=lambda item: len(item[0]))
    return deduplicate_takes(_create_row(path, *match.groups()) for path, match in shortest_first)


def _create_row(path: str, actress: str, word: str, emotion: str) -> Row:
    label = LABELS_BY_SPELLING[emotion.lower()]
    return {"path": path, "label": label, "subject": f"{actress.upper()}F", "word": word.lower()}
