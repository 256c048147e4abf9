"""CREMA-D: `1001_DFA_ANG_XX.wav` is actor, sentence, emotion and intensity."""

from collections.abc import Iterator

from emospike.data.corpora.rows import Row, deduplicate_takes, match_paths
from emospike.data.modalities import Modality
from emospike.io.files import get_file_kind, get_suffix

NAME = "CREMA-D"
SUBJECT_PATTERN = r"(?<!\d)(1\d{3})_[A-Z]{3}_(?:ANG|DIS|FEA|HAP|NEU|SAD)_[^/]*$"
LABELS_BY_CODE = {
    "ANG": "anger",
    "DIS": "disgust",
    "FEA": "fear",
    "HAP": "happiness",
    "NEU": "neutral",
    "SAD": "sadness",
}


def scan(files: list[str], modality: Modality | None) -> Iterator[Row]:
    """Yield a row for each CREMA-D file in `files`, preferring video if `modality` is visual, and otherwise WAV."""

    # A full clone has each take as WAV, MP3 and video.
    def is_preferred(path: str) -> bool:
        return get_file_kind(path) == "video" if modality and modality.is_visual else get_suffix(path) == ".wav"

    matches = match_paths(files, rf"(\d{{4}})_([A-Z]{{3}})_({'|'.join(LABELS_BY_CODE)})_([A-Z]+)")
    preferred_first = sorted(matches, key=lambda item: not is_preferred(item[0]))
    return deduplicate_takes(_create_row(path, *map(str.upper, match.groups())) for path, match in preferred_first)


def _create_row(path: str, actor: str, sentence: str, code: str, intensity: str) -> Row:
    return {"path": path, "label": LABELS_BY_CODE[code], "subject": actor, "sentence": sentence, "intensity": intensity}
