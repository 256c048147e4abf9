"""Match the parts of a path that are known not to name a person: dates, sessions, versions, devices and classes."""

import re
from collections.abc import Iterable

from emospike.data.labels import EMOTIONS, SPLITS
from emospike.data.subjects import SUBJECT_PREFIXES, normalise_subject_name

# A number after one of these belongs to it, as in `take_3`.
_NUMBERED_WORDS = (
    "day|week|month|session|sess|visit|take|trial|run|rep|repetition|part|batch|fold|set|block|segment|seg|chunk"
    "|sentence|statement|word|utt|utterance|scene|frame|cam|camera|mic|microphone|device|channel|room|copy|version"
)
# Versions, kinds of file, and the prefixes that cameras, phones and recorders give. Only a number that is attached
# to one, or that ends the file name, belongs to it: in `face_07_2.png`, 07 may be a person.
_DESCRIPTIVE_WORDS = (
    "orig|original|raw|clean|aug|augmented|augmentation|noise|noisy|quiet|loud|flip|flipped|mirror|mirrored|aligned"
    "|crop|cropped|resized|processed|edited|data|wav|mp|flac|png|jpg|audio|video|image|im|pic|picture|photo|face|clip"
    "|file|sample|rec|recording|voice|memo|new|more|extra|other|morning|afternoon|evening|night|male|female|fer"
    "|img|vid|aud|ptt|wa|whatsapp|signal|pxl|dsc|dscn|dscf|cimg|mvi|mov|gopr|dji|zoom|win|pro|screenshot|webcam|phone"
)
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_YEAR = r"(?:19[89]|20[0-9])\d"
_DATE = (
    rf"{_YEAR}[-_./]?(?:0[1-9]|1[0-2])[-_./]?[0-3]\d"
    rf"|{_YEAR}[-_./]\d\d?[-_./]\d\d?"
    rf"|\d\d?[-_.]\d\d?[-_.]{_YEAR}"
    rf"|{_YEAR}-(?:0[1-9]|1[0-2])(?=/)"
    rf"|(?:\d\d?[-_ ]?)?{_MONTH}[-_ ]?(?:\d\d?,?[-_ ])?{_YEAR}"
)
_TIME = r"[T _-]*(?:at )?(?:\d{6,}|\d\d?[-_.:]\d\d[-_.:]\d\d)(?: ?[AP]M)?"
_WORD_START = r"(?<![^\W\d_])"
_WORD_END = r"(?![^\W\d_])"
_EXTENSION = r"\.\w+$"
_NON_PERSON = (
    rf"(?<!\d)(?:{_DATE})(?:{_TIME})?(?!\d)"
    rf"|{_WORD_START}(?:{_NUMBERED_WORDS})s?{_WORD_END}(?:[ _-]?\d+)?"
    rf"|{_WORD_START}(?:{_DESCRIPTIVE_WORDS}|{'|'.join(SPLITS)})s?{_WORD_END}(?:[ _(-]+\d+(?=\)?{_EXTENSION})|\d*)"
    rf"|{_EXTENSION}"
)


def compile_non_person_pattern(labels: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches each span of a path that can't name a person, emotions and `labels` included."""
    classes = {*EMOTIONS, *(re.escape(label) for label in set(labels) if not label.isdecimal())}
    alternatives = "|".join(sorted(classes, key=lambda name: (-len(name), name)))
    return re.compile(rf"{_NON_PERSON}|{_WORD_START}(?:{alternatives}){_WORD_END}", re.IGNORECASE)


def may_be_person(name: str) -> bool:
    """Return whether any part of the directory `name` could name a person."""
    remainder = re.sub(_NON_PERSON, "", name, flags=re.IGNORECASE).strip(" _.-")
    return bool(remainder) and name.lower() not in EMOTIONS


def is_person_id(name: str) -> bool:
    """Return whether `name` is an id such as `speaker_3`, `S01` or `F2`."""
    return bool(re.fullmatch(rf"(?:{SUBJECT_PREFIXES}|id|[psmf])\d+", normalise_subject_name(name)))
