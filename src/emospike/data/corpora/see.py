"""SEE: parallel trees `event/` and `frame/`, each of `CLASS/1_001_man_24_Master_normal_angry_45_take000/00000.jpg`.

`emotion.json` gives the official split, which shares volunteers between training and test. The corpus's authors name
these `event_30/` and `emotion_new_adjust2.json`.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePosixPath

from emospike.data.corpora.rows import Row, match_paths
from emospike.data.modalities import Modality
from emospike.errors import EmospikeError
from emospike.io.events.reading import EVENT_DIRECTORY_PATTERN
from emospike.io.files import get_suffix, list_directory, open_file

NAME = "SEE"
SUBJECT_PATTERN = r"\d+_(\d+)_[a-z]+_\d+_[^/]+_\d+_take\d+[^/]*$"
HAS_FIXED_DIRECTORIES = True
# The fields are index, volunteer, sex, age, degree, lighting, emotion, length and take.
SEQUENCE_PATTERN = r"\d+_(\d+)_([a-z]+)_(\d+)_([^/]+?)_([a-z]+)_([a-z]+)_\d+_take\d+"


def parse_sequence_name(name: str) -> Row:
    """Return the label, subject and other columns that the sequence `name` encodes."""
    match = re.fullmatch(SEQUENCE_PATTERN, name, re.IGNORECASE)
    if not match:
        raise EmospikeError(f"'{name}' is not the name of a SEE sequence")
    subject, sex, age, degree, lighting, label = match.groups()
    return {
        "label": label,
        "subject": subject,
        "sex": sex.lower(),
        "age": age,
        "degree": degree,
        "lighting": lighting.lower(),
    }


def scan(files: list[str], modality: Modality | None) -> Iterator[Row]:
    """Yield a row for each SEE sequence in `files`, whose path is the directory of its event frames."""
    # The image paths by sequence name, and then by tree: `frame`, or the name of an event directory.
    sequences: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    roots = set()
    for path, match in match_paths(files, rf"({EVENT_DIRECTORY_PATTERN}|frame)/[^/]+/({SEQUENCE_PATTERN})/\d+"):
        sequences[match[2]][match[1].lower()].append(path)
        roots.add(path[: match.start(1)] or ".")
    if not sequences:
        return
    # The split file is beside `event/`, so it is not in `files` if the user named `event/` itself.
    siblings = [path for root in roots for path in list_directory(root)]
    splits = _read_splits(sorted({path for path in files + siblings if get_suffix(path) == ".json"}))
    for name, images_by_tree in sequences.items():
        intensity_frames = images_by_tree.pop("frame", [])
        if len(images_by_tree) > 1:
            raise EmospikeError(f"{name}: is in both {' and '.join(images_by_tree)}; name the directory to use")
        event_frames = next(iter(images_by_tree.values()), [])
        images = event_frames + intensity_frames
        row: Row = {"path": images[0].rpartition("/")[0], "uses": images}
        if event_frames:
            yield row | parse_sequence_name(name) | {"split": splits.get(name)}
        else:
            yield row | {"reason": "has no event frames"}


def _read_splits(paths: list[str]) -> dict[str, str]:
    """Return the split of each sequence name, from whichever of the JSON files `paths` lists them."""
    splits_by_path = {}
    for path in paths:
        with open_file(path) as file:
            try:
                splits_by_path[path] = {name: entry["subset"] for name, entry in json.load(file)["database"].items()}
            except (ValueError, KeyError, TypeError, AttributeError):
                if PurePosixPath(path).name.lower().startswith("emotion"):
                    raise EmospikeError(f"{path}: not SEE's list of sequences, with a 'subset' for each") from None
    first_splits = next(iter(splits_by_path.values()), {})
    if any(splits != first_splits for splits in splits_by_path.values()):
        raise EmospikeError(f"{' and '.join(splits_by_path)}: give different splits; keep one of them in the directory")
    return first_splits
