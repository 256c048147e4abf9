"""RAF-DB's basic emotions: `train_00001.jpg` and `train_00001_aligned.jpg`, with codes in `list_patition_label.txt`.

Kaggle's copy has one directory per code instead.
"""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from emospike.data.corpora.rows import Row, deduplicate_takes, match_paths
from emospike.data.modalities import Modality
from emospike.errors import EmospikeError
from emospike.io.files import open_file

NAME = "RAF-DB"
LABEL_FILE_NAME = "list_patition_label.txt"
LABELS_BY_CODE = {
    "1": "surprise",
    "2": "fear",
    "3": "disgust",
    "4": "happiness",
    "5": "sadness",
    "6": "anger",
    "7": "neutral",
}
_IMAGE_PATTERN = r"(?P<image>(?P<split>train|test)_\d{4,5})(?P<aligned>_aligned)?"


def scan(files: list[str], modality: Modality | None) -> Iterator[Row]:
    """Yield a row for each RAF-DB image in `files`. An aligned image takes precedence over its original."""
    # The images and the label file of the compound emotions have the same names as those of the basic emotions.
    basic_files = [path for path in files if "compound" not in path.lower().split("/")[-4:]]
    images = sorted(match_paths(basic_files, _IMAGE_PATTERN), key=lambda item: not item[1]["aligned"])
    label_files = [path for path, _ in match_paths(basic_files, "list_par?tition_label")]
    codes = _read_codes(label_files[0]) if label_files else _infer_codes_from_directories(images)
    if not codes:
        return
    rows = ({"path": path, "split": match["split"], "image": match["image"].lower()} for path, match in images)
    for row in deduplicate_takes(rows):
        code = codes.get(row.pop("image", ""))
        if code:
            row["label"] = LABELS_BY_CODE[code]
        else:
            row.setdefault("reason", f"{LABEL_FILE_NAME} gives it no label")
        yield row


def _read_codes(path: str) -> dict[str, str]:
    """Return the emotion code of each image name in the label file at `path`."""
    with open_file(path) as file:
        text = file.read().decode(errors="replace").lower()
    codes = dict(re.findall(r"((?:train|test)_\d+)\S*?[\s,]+(\d+)", text))
    if not codes or set(codes.values()) - set(LABELS_BY_CODE):
        raise EmospikeError(f"{path}: not the list of {NAME}'s basic emotions, with an image and a code from 1 to 7")
    return codes


def _infer_codes_from_directories(images: list[tuple[str, re.Match[str]]]) -> dict[str, str]:
    """Return the emotion code of each image name in Kaggle's layout, or no codes for another layout."""
    if not images:
        return {}
    directories = {path: PurePosixPath(path).parent.name.lower() for path, _ in images}
    directory_names = set(directories.values())
    if directory_names <= set(LABELS_BY_CODE) and all(match["aligned"] for _, match in images):
        return {match["image"].lower(): directories[path] for path, match in images}
    if directory_names <= {"aligned", "original"}:
        raise EmospikeError(
            f"{images[0][0]}: {NAME}'s labels are in EmoLabel/{LABEL_FILE_NAME}; give the directory that holds both"
        )
    return {}
