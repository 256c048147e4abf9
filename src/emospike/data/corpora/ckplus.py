"""CK+: frames `S005_001_00000011.png` (subject, sequence, frame), each sequence running from neutral to its peak.

The original has labels in `…_emotion.txt` files, and its samples are the peak frames. The same holds for sequences
that are sorted into class directories. "CK+48" has class directories of single frames.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePosixPath

from emospike.data.corpora.rows import Row, match_paths
from emospike.data.labels import EMOTIONS, get_label_key
from emospike.data.modalities import Modality
from emospike.io.files import get_file_kind, open_file

NAME = "CK+"
SUBJECT_PATTERN = r"(?<![a-z])(S\d{3})(?:_\d{3}_\d{8}[^/]*|/\d{3})$"
HAS_FIXED_DIRECTORIES = True
LABELS_BY_CODE: dict[float, str] = dict(
    enumerate(["neutral", "anger", "contempt", "disgust", "fear", "happiness", "sadness", "surprise"])
)


def scan(files: list[str], modality: Modality | None) -> Iterator[Row]:
    """Yield a row for each CK+ sequence in `files`, or for each frame that is directly in a class directory."""
    label_files = {match[1].upper(): path for path, match in match_paths(files, r"(S\d{3}_\d{3})_\d{8}_emotion")}
    frames_by_sequence = defaultdict(list)
    for path, match in match_paths(files, r"(S\d{3}_\d{3})_\d{8}"):
        if get_file_kind(path) == "image":
            frames_by_sequence[match[1].upper(), PurePosixPath(path).parent].append(path)
    for (sequence, directory), frames in frames_by_sequence.items():
        columns = {"subject": sequence[:4], "sequence": sequence}
        is_sequence_directory = directory.name.upper() in (sequence, sequence[5:])
        if directory.name.lower() in EMOTIONS or not (label_files or is_sequence_directory):
            yield from ({"path": path, "label": directory.name, **columns} for path in frames)
            continue
        row: Row = {"path": str(directory) if modality and modality.is_image_sequence else frames[-1], "uses": frames}
        if sequence in label_files:
            label = _read_label(label_files[sequence])
            reason = f"{label_files[sequence]} doesn't hold an emotion code from 0 to 7"
        else:
            label = None if label_files else _find_emotion_directory(directory)
            reason = "the sequence has no emotion label"
        yield row | ({"label": label, **columns} if label else {"reason": reason})


def _read_label(path: str) -> str | None:
    with open_file(path) as file:
        code = file.read(100)
    try:
        return LABELS_BY_CODE.get(float(code))
    except ValueError:
        return None


def _find_emotion_directory(directory: PurePosixPath) -> str | None:
    """Return the innermost of the last three names in `directory` that is an emotion."""
    return next((name for name in reversed(directory.parts[-3:]) if get_label_key(name) in EMOTIONS), None)
