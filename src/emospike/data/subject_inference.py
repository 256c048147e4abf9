"""Find the field of a dataset's paths that names its people, or raise an error that lists the candidates.

Each candidate field is a regular expression of the kind that `--subjects` takes, so an error can print the exact
option that selects it. Dates, class names and the words in `path_tokens` are never candidates.
"""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from emospike.data.path_tokens import compile_non_person_pattern
from emospike.data.subjects import SUBJECT_PREFIXES, normalise_subject_name
from emospike.errors import EmospikeError

_PREFIXED_ID = rf"(?i)(?<![a-z])((?:{SUBJECT_PREFIXES})(?:[ _-][a-z]{{0,2}})?\d+)"
_PARTICIPANT_ID = r"(?i)(?<![a-z])(P[ _-]?\d+)"
_SEPARATORS = "_ .-"
_MAX_TOKENS = 12
# Fewer distinct words than this are as likely to be rooms, devices or sentences.
MIN_NAME_COUNT = 5
# A field is a candidate if this fraction of the paths has a value in it. To be chosen, it needs 1 - this fraction.
MIN_COVERAGE = 0.25
_MAX_LISTED_CANDIDATES = 8


class AmbiguousPeopleError(EmospikeError):
    """The paths have fields that may name people, and none of them clearly does."""


@dataclass(frozen=True)
class PathField:
    """A part of each path. `values` holds what the regular expression `rule` captures, or "" without a match."""

    rule: str
    values: list[str]
    # Those of `values` that are neither empty nor a date, a class or a non-person word.
    unexplained_values: list[str]
    # Whether every unexplained value is in a directory name.
    in_directories: bool
    # Whether every unexplained value ends with a digit, at the end of the file name's stem.
    ends_file_names: bool

    @property
    def coverage(self) -> float:
        """The fraction of the paths that have an unexplained value."""
        return len(self.unexplained_values) / len(self.values)

    @property
    def source(self) -> str:
        return "directory names" if self.in_directories else "file names"

    @property
    def states_subjects(self) -> bool:
        """Whether directories such as `speaker_3` name the subject of every sample."""
        return self.rule == _PREFIXED_ID and self.in_directories and all(self.values)

    @cached_property
    def keys(self) -> list[str]:
        """The normalised `values`."""
        keys_by_value = {value: value and normalise_subject_name(value) for value in set(self.values)}
        return [keys_by_value[value] for value in self.values]

    @cached_property
    def distinct_keys(self) -> set[str]:
        return set(self.keys) - {""}

    @cached_property
    def is_person_id(self) -> bool:
        """Whether values are like `speaker3` or `P03`. `p3` may be a photo, and `S03` a sentence."""
        if self.rule == _PARTICIPANT_ID:
            return any(re.fullmatch(r"P\D?\d\d+", value) for value in set(self.values))
        return self.rule == _PREFIXED_ID

    @cached_property
    def is_name_list(self) -> bool:
        """Whether there are enough values, all like `anna` or all like `S3`."""
        patterns = r"\D{2,}|[^\x00-\x7f]", r"(?:[ps]|id)\d+"
        is_uniform = any(all(re.fullmatch(pattern, key) for key in self.distinct_keys) for pattern in patterns)
        return is_uniform and len(self.distinct_keys) >= MIN_NAME_COUNT

    def describe(self) -> str:
        """Return the `--subjects` option that selects this field, with example values and their file counts."""
        counts = Counter(filter(None, self.values))
        examples = ", ".join(f"{value} ({counts[value]})" for value in sorted(counts)[:3])
        return f"--subjects {shlex.quote(self.rule)} for {len(self.distinct_keys)} people such as {examples}"


def find_person_field(paths: Sequence[str], labels: Sequence[str] | None) -> PathField | None:
    """Return the one field of the relative `paths` that clearly names people, or None if no field could.

    Fields that match `labels` are excluded. Raise `AmbiguousPeopleError` if there are candidates but none is clear.
    """
    candidates = _list_candidates(paths, labels)
    if not candidates:
        return None
    if candidates[0].states_subjects:
        return candidates[0]
    likely_fields = [field for field in candidates if field.is_person_id or field.is_name_list]
    if len(likely_fields) == 1 and _is_unambiguous(likely_fields[0], candidates, paths):
        return likely_fields[0]
    ranked = sorted(candidates, key=lambda field: field not in likely_fields)
    options = [field.describe() for field in ranked[:_MAX_LISTED_CANDIDATES]]
    raise AmbiguousPeopleError(
        f"can't tell which part of a path such as '{paths[0]}' names the person. Give {'; or '.join(options)}; "
        "or --subjects none if the paths name nobody; or write a manifest with the header path,label,subject"
    )


def _is_unambiguous(field: PathField, candidates: list[PathField], paths: Sequence[str]) -> bool:
    if field.coverage <= 1 - MIN_COVERAGE:
        return False
    if field.is_person_id and len(field.distinct_keys) > 1:
        return True
    # The number that ends `anna_3` is an index of Anna's files.
    if any(other is not field and not other.ends_file_names for other in candidates):
        return False
    # A name that also occurs elsewhere in another person's path means that the field is not always in one position.
    names = {value.casefold() for value in field.values if value}
    return all(
        names.intersection(re.split(rf"[/{_SEPARATORS}]", path.casefold())) <= {value.casefold()}
        for path, value in zip(paths, field.values, strict=True)
    )


def _list_candidates(paths: Sequence[str], labels: Sequence[str] | None) -> list[PathField]:
    """Return a field for each distinct partition of `paths` that could be by person."""
    non_person = compile_non_person_pattern(labels or ())
    masked_paths = [non_person.sub(lambda match: "\0" * len(match[0]), path) for path in paths]
    candidates: dict[bytes, PathField] = {}
    for rule in _generate_rules(paths):
        field = _extract_field(rule, paths, masked_paths)
        if field.coverage >= MIN_COVERAGE and _could_name_people(field, paths, labels):
            partition = pd.factorize(np.array(field.keys, object))[0]
            candidates.setdefault(partition.tobytes(), field)
    return list(candidates.values())


def _could_name_people(field: PathField, paths: Sequence[str], labels: Sequence[str] | None) -> bool:
    if field.states_subjects or (field.is_person_id and field.in_directories):
        return True
    if 2 * len(set(field.unexplained_values)) > len(field.unexplained_values) and not field.in_directories:
        return False  # too few values recur
    if field.is_person_id:
        return True
    if len(set(field.keys)) < 2:
        return False
    if labels is not None and len(set(zip(field.keys, labels, strict=True))) == len(set(labels)):
        return False  # one value per class: a synonym of the label
    if field.ends_file_names and all(map(str.isdecimal, field.distinct_keys)):
        directories = (path.rpartition("/")[0] for path in paths)
        distinct_pairs = {(directory, key) for directory, key in zip(directories, field.keys, strict=True) if key}
        # Otherwise the field is an index of the files in each directory.
        return len(distinct_pairs) < 0.9 * len(field.unexplained_values)
    return True


def _generate_rules(paths: Sequence[str]) -> Iterator[str]:
    """Yield a rule for ids in any position, and then for each directory, token, and part of a token."""
    yield _PREFIXED_ID
    yield _PARTICIPANT_ID
    directories = [directory.split("/") for directory in {path.rpartition("/")[0] for path in paths} if directory]
    for level in range(max(map(len, directories), default=0)):
        prefix = "^" + "[^/]+/" * level
        yield f"{prefix}([^/]+)/"
        names = {parts[level] for parts in directories if level < len(parts)}
        yield from (f"{prefix}{pattern}[^/]*/" for pattern in _generate_token_patterns(names))
    file_names = {path.rpartition("/")[2] for path in paths}
    yield from (f"(?:^|/){pattern}[^/]*$" for pattern in _generate_token_patterns(file_names))


def _generate_token_patterns(names: set[str]) -> Iterator[str]:
    text = "/".join(names)
    separators = "".join(separator for separator in _SEPARATORS if separator in text) or "_"
    token_lists = [re.findall(f"[^{separators}]+", name) for name in names]
    token = f"[^/{separators}]+"
    letters = rf"[^\d/{separators}]+"
    for index in range(min(max(map(len, token_lists)), _MAX_TOKENS)):
        prefix = f"(?:{token}[{separators}]+){{{index}}}" if index else ""
        yield f"{prefix}({token})"
        if any(re.search(r"\D\d|\d\D", tokens[index]) for tokens in token_lists if index < len(tokens)):
            yield f"{prefix}({letters})"
            yield rf"{prefix}({letters}\d+)"
            yield rf"{prefix}(?:{letters})?(\d+)"
            yield rf"{prefix}(?:{letters})?\d+({letters})"


def _extract_field(rule: str, paths: Sequence[str], masked_paths: Sequence[str]) -> PathField:
    values = []
    unexplained_values = []
    in_directories = True
    ends_file_names = True
    for match, masked_path in zip(map(re.compile(rule).search, paths), masked_paths, strict=True):
        values.append(match[1] if match else "")
        if match and "\0" not in masked_path[match.start(1) : match.end(1)]:
            unexplained_values.append(match[1])
            remainder = match.string[match.end(1) :]
            in_directories = in_directories and "/" in remainder
            if ends_file_names:
                ends_file_names = match[1][-1].isdecimal() and bool(re.fullmatch(r"\)?(\.\w+)?", remainder))
    return PathField(rule, values, unexplained_values, in_directories, ends_file_names)
