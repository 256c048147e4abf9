"""Canonical names for emotions and for the train, validation and test splits."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable

from emospike.utils.spelling import index_by_spelling

_EMOTION_SPELLINGS = {
    "anger": "angry",
    "boredom": "bored",
    "calm": "calmness",
    "contempt": "contemptuous",
    "disgust": "disgusted",
    "fear": "fearful afraid scared",
    "happiness": "happy",
    "neutral": "neutrality",
    "sadness": "sad",
    "surprise": "surprised suprise suprised",
}
_SPLIT_SPELLINGS = {
    "train": "training",
    "validation": "val valid dev devel development publictest",
    "test": "testing privatetest eval evaluation",
}
_PUNCTUATION = " .,;:!'\"\u2018\u2019“”。"
_ZERO_WIDTH_SPACE = "\u200b"

# Each maps a lower-case spelling to its canonical name.
EMOTIONS = index_by_spelling(_EMOTION_SPELLINGS)
SPLITS = index_by_spelling(_SPLIT_SPELLINGS)


def normalise_label(label: str) -> str:
    """Return the canonical name of a known emotion (`anger` for `Angry`), or else `label` with normalised spacing."""
    text = unicodedata.normalize("NFC", label).replace(_ZERO_WIDTH_SPACE, "")
    text = " ".join(text.split())
    spelling = unicodedata.normalize("NFKC", text).lower().strip(_PUNCTUATION)
    return EMOTIONS.get(spelling, text)


def get_label_key(label: str) -> str:
    """Return a key that is equal for `Joy` and `joy`, for `high_arousal` and `high arousal`, and for `1.0` and `1`."""
    text = unicodedata.normalize("NFKC", normalise_label(label)).casefold().replace("_", " ")
    text = text.rstrip(".,;。") or text
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", text)


def choose_class_names(labels: Iterable[str]) -> dict[str, str]:
    """Map each of `labels` to the name of its class: the shortest spelling, preferably in lower case."""
    names = {label: normalise_label(label) for label in set(labels)}
    names_by_key: dict[str, str] = {}
    for name in sorted(names.values(), key=lambda name: (len(name), name != name.lower(), name)):
        names_by_key.setdefault(get_label_key(name), name)
    return {label: names_by_key[get_label_key(name)] for label, name in names.items()}


def find_fractional_label(labels: Iterable[object]) -> str | None:
    """Return a label such as 2.33, which is a rating on a continuous scale and not a class, if there is one."""
    for label in sorted(set(map(str, labels))):
        try:
            value = float(label.replace(",", "."))
        except ValueError:
            continue
        if math.isfinite(value) and not value.is_integer():
            return label
    return None


def is_missing(cell: str) -> bool:
    """Return whether `cell` is empty, or is how R, pandas, a database, a spreadsheet or a person writes no value."""
    return bool(re.fullmatch(r"(?i)|<?n/?a>?|n\.a\.|nan|null|#n/a|#nv|#[a-z/0]+[!?]|[-?.\u2013\u2014]+", cell))


def parse_split_name(name: str) -> str | None:
    """Return the split that a `name` such as `Train`, `val_set` or `FER2013Test` denotes, or None."""
    match = re.fullmatch(rf"(?:fer2013)?({'|'.join(SPLITS)})(?:[ _-]?(?:set|data|images|split))?", name.lower())
    return SPLITS[match[1]] if match else None


def resolve_split_names(names: Collection[str]) -> dict[str, str]:
    """Map those of `names` that denote a split to it. `eval` is `test`, or `validation` if another name is `test`."""
    splits = {name: split for name in names if (split := parse_split_name(name))}
    evaluation_names = [name for name in splits if name.lower().startswith("eval")]
    if any(split == "test" and name not in evaluation_names for name, split in splits.items()):
        splits |= dict.fromkeys(evaluation_names, "validation")
    return splits
