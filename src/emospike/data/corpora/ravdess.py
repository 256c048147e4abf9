"""RAVDESS: `03-01-05-01-02-01-12.wav` is modality, channel, emotion, intensity, statement, repetition and actor."""

import re
from collections.abc import Iterator

from emospike.data.corpora.rows import Row, deduplicate_takes, match_paths
from emospike.data.modalities import Modality

NAME = "RAVDESS"
SUBJECT_PATTERN = r"(?<!\d)0[123]-0[12]-0[1-8]-0[12]-0[12]-0[12]-(\d\d)(?!\d)[^/]*$"
LABELS = ["neutral", "calm", "happiness", "sadness", "anger", "fear", "disgust", "surprise"]


def scan(files: list[str], modality: Modality | None) -> Iterator[Row]:
    """Yield a row for each RAVDESS file in `files`, preferring video if `modality` is visual, and otherwise audio."""
    # A take is distributed as audio-video (1), silent video (2) and audio (3). Only one of them is a sample.
    format_preference = "213" if modality and modality.is_visual else "312"
    matches = match_paths(files, r"0([123])-0([12])-0([1-8])-0([12])-0([12])-0([12])-(\d\d)")

    def get_sort_key(item: tuple[str, re.Match[str]]) -> tuple[int, int]:
        path, match = item
        return format_preference.index(match[1]), len(path)

    preferred_first = sorted(matches, key=get_sort_key)
    return deduplicate_takes(_create_row(path, *match.groups()[1:]) for path, match in preferred_first)


def _create_row(
    path: str, channel: str, emotion: str, intensity: str, statement: str, repetition: str, actor: str
) -> Row:
    return {
        "path": path,
        "label": LABELS[int(emotion) - 1],
        "subject": actor,
        "sex": "male" if int(actor) % 2 else "female",
        "channel": "speech" if channel == "1" else "song",
        "intensity": "normal" if intensity == "1" else "strong",
        "statement": statement,
        "repetition": repetition,
    }
