"""Assign a dataset's `subject` and `person` columns, from a rule, the layout, known file names or inference."""

import posixpath
import re
from dataclasses import replace

import numpy as np

from emospike.data.corpora import CorpusSubject, find_corpus_subjects
from emospike.data.dataset import ANONYMOUS_PREFIX, Dataset
from emospike.data.subject_inference import AmbiguousPeopleError, PathField, find_person_field
from emospike.data.subjects import get_person_key, merge_linked_names, unify_spellings
from emospike.errors import EmospikeError

# The value of `subjects` that disables the inference of people from paths.
NO_GUESS = "none"


def compile_subject_rule(subjects: str | None) -> re.Pattern[str] | None:
    """Compile the regular expression `subjects`. Return None if it is None or `NO_GUESS`."""
    if subjects is None or subjects.lower() == NO_GUESS:
        return None
    try:
        return re.compile(subjects)
    except re.error as error:
        raise EmospikeError(f"subjects '{subjects}': not a regular expression ({error})") from None


def assign_subjects_by_rule(data: Dataset, rule: re.Pattern[str], root: str | None) -> Dataset:
    """Return `data` with a `subject` column of what `rule` captures in each path, or "" where it doesn't match.

    The subject is the group named `subject`, or else all groups, or else the whole match. `rule` is applied to the
    paths relative to `root` and, if it matches none of those, to the full paths.
    """
    relative_paths = _get_relative_paths(data, root)
    subjects = [_extract_subject(rule, path) for path in relative_paths]
    if not any(subjects):
        subjects = [_extract_subject(rule, path) for path in data.table["path"]]
    if relative_paths and not any(subjects):
        raise EmospikeError(f"subjects '{rule.pattern}': matches no path, such as {relative_paths[0]}")
    return replace(data, table=data.table.assign(subject=subjects), people_source=f"the rule {rule.pattern}")


def assign_people(data: Dataset, root: str | None, ruled: bool, guess: bool) -> Dataset:
    """Return `data` with a `person` column, and with a `subject` column if the paths name every sample's subject.

    If `data` already has subjects, its `people_source` must describe them. `ruled` means that they are from the user's
    rule, so a known corpus's file names do not merge them. With `guess`, the people of a dataset without subjects are
    inferred from its paths, relative to `root`.
    """
    table = data.table.copy()
    source = data.people_source
    paths = [sample if isinstance(sample, str) else "" for sample in data.samples]
    subjects_by_path = find_corpus_subjects(paths)
    corpus_subjects = [subjects_by_path.get(path) for path in paths]
    # Samples that share a link key are one person, whose key lists all of their names.
    names = [[get_person_key(known.subject, known.corpus)] if known else [] for known in corpus_subjects]
    link_keys = [[] if ruled else list(row_names) for row_names in names]

    if "subject" in table:
        for row, (subject, known) in enumerate(zip(table["subject"], corpus_subjects, strict=True)):
            names[row].append(get_person_key(subject, known.corpus if known else None))
            link_keys[row].append(get_person_key(subject))
    else:
        corpora = sorted({known.corpus for known in subjects_by_path.values()})
        if corpora:
            source = f"{' and '.join(corpora)} file names"
            if all(corpus_subjects):
                table["subject"] = [_format_subject(subjects_by_path[path], len(corpora)) for path in paths]
        unknown_rows = [row for row, path in enumerate(paths) if path and path not in subjects_by_path]
        field = _infer_person_field(data, unknown_rows, root) if guess else None
        if field:
            for row, name in zip(unknown_rows, field.values, strict=True):
                if name:
                    # The name keeps its spelling, since `data inspect` shows it.
                    names[row].append(re.sub("[|:]", "_", name))
                    link_keys[row] = [get_person_key(name)]
            if field.states_subjects and len(unknown_rows) == len(table):
                table["subject"] = field.values
                source = field.source
            else:
                source = _describe_inferred_source(field, source)

    if "subject" in table:
        table["subject"] = unify_spellings(table["subject"].tolist())
    table["person"] = ANONYMOUS_PREFIX + table["digest"].astype(str)
    if not any(names):
        return replace(data, table=table, people_source=None)
    anonymous_keys = table["person"].tolist()
    table["person"] = merge_linked_names(_fill_empty(names, anonymous_keys), _fill_empty(link_keys, anonymous_keys))
    return replace(data, table=table, people_source=source)


def _extract_subject(rule: re.Pattern[str], path: str) -> str:
    match = rule.search(path)
    if not match:
        return ""
    if "subject" in rule.groupindex:
        return match["subject"] or ""
    return "-".join(filter(None, match.groups())) if rule.groups else match[0]


def _format_subject(known: CorpusSubject, corpus_count: int) -> str:
    """Return the subject's name, after its corpus if there are several corpora."""
    return known.subject if corpus_count == 1 else f"{known.corpus} {known.subject}"


def _infer_person_field(data: Dataset, rows: list[int], root: str | None) -> PathField | None:
    if not rows:
        return None
    subset = data.select(np.array(rows))
    labels = subset.table["label"].tolist() if "label" in subset.table else None
    try:
        return find_person_field(_get_relative_paths(subset, root), labels)
    except AmbiguousPeopleError as error:
        raise AmbiguousPeopleError(f"{data.name}: {error}") from None


def _describe_inferred_source(field: PathField, other_source: str | None) -> str:
    examples = ", ".join(sorted(set(field.values) - {""})[:3])
    source = f"{field.source} such as {examples}"
    return f"{other_source} and {source}" if other_source else source


def _fill_empty(lists: list[list[str]], defaults: list[str]) -> list[list[str]]:
    return [values or [default] for values, default in zip(lists, defaults, strict=True)]


def _get_relative_paths(data: Dataset, root: str | None) -> list[str]:
    """Return the paths relative to `root` or, if it is None, to their common directory."""
    paths = [path.replace("\\", "/") for path in data.table["path"]]
    if root is None:
        root = posixpath.commonprefix(paths).rpartition("/")[0]
    return [path.removeprefix(f"{root}/") for path in paths]
