"""eNTERFACE'05: `subject 1/anger/sentence 1/s1_an_1.avi`. File names have errors, so only directories are read."""

from collections.abc import Iterator

from emospike.data.corpora.rows import Row, match_paths
from emospike.data.modalities import Modality
from emospike.io.files import get_file_kind

NAME = "eNTERFACE'05"
SUBJECT_PATTERN = r"subject (\d+)/[a-z]+/sentence \d+/[^/]+$"
HAS_FIXED_DIRECTORIES = True


def scan(files: list[str], modality: Modality | None) -> Iterator[Row]:
    """Yield a row for each eNTERFACE'05 recording in `files`."""
    pattern = r"subject (\d+)/(anger|disgust|fear|happiness|sadness|surprise)/(?:sentence (?P<sentence>\d+)/)?[^/]+"
    matches = [
        (path, match) for path, match in match_paths(files, pattern) if get_file_kind(path) in ("video", "audio")
    ]
    if not any(match["sentence"] for _, match in matches):
        return  # plain subject and class directories
    for path, match in matches:
        subject, label, sentence = match.groups()
        if sentence:
            yield {"path": path, "label": label, "subject": subject, "sentence": sentence}
        else:
            yield {"path": path, "reason": "an uncut recording of several sentences"}
