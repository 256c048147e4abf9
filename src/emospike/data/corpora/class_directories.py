"""Class directories: `[split/][subject/]class/file`, with the directories in any order."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from emospike.data.corpora.rows import Row
from emospike.data.labels import EMOTIONS, get_label_key, parse_split_name, resolve_split_names
from emospike.data.path_tokens import is_person_id, may_be_person
from emospike.errors import EmospikeError

NAME = "class folders"
UNCLASSIFIED_REASON = "not in a class directory like the other files"
_KNOWN_CLASSES = frozenset([*EMOTIONS, "positive", "negative"])
# Words in the names of the directories that corpora are distributed in.
_CORPUS_DIRECTORY = re.compile(
    r"actor|speaker|speech|song|audio|video|ravdess|crema|emo-?db|tess|savee|jaffe", re.IGNORECASE
)


class Location(NamedTuple):
    """A file's `split`, and its `directories` below the root, without the one that names the split."""

    split: str | None
    directories: tuple[str, ...]


def scan(root: Path, files: list[str], class_keys: Collection[str]) -> Iterator[Row]:
    """Yield a row for each of `files`, labelled by its path below `root`.

    `class_keys` holds the label key of each class that the user named, and selects the part of a path that is the
    label. Without it, an ambiguous layout raises an `EmospikeError` that lists the possible `--classes` options.
    """
    locations = _locate_files(root, files)
    labels = _label_by_tokens(locations, class_keys) or _label_by_level(root, locations, class_keys)
    labelled_files = [path for path, label in labels.items() if label]
    unsplit_files = [path for path in labelled_files if not locations[path].split]
    if 0 < len(unsplit_files) < len(labelled_files):
        raise EmospikeError(
            f"{root}: {len(unsplit_files)} of {len(files)} files, such as {unsplit_files[0]}, are in no train, "
            "validation or test directory, though the others are; rename their directory, or write a manifest with "
            "path,label,split"
        )
    for path, label in labels.items():
        if label:
            yield {"path": path, "label": label, "split": locations[path].split}
        else:
            yield {"path": path, "reason": UNCLASSIFIED_REASON}


def _label_by_tokens(locations: dict[str, Location], class_keys: Collection[str]) -> dict[str, str | None] | None:
    """Find `class_keys` within names such as `P01_angry/` or `anna/angry_1.wav`.

    Return None if a class is a whole directory name, or if no path contains one.
    """
    directories = {name for location in locations.values() for name in location.directories}
    if not class_keys or _contains_class(directories, class_keys):
        return None
    labels = {}
    for path, location in locations.items():
        directory_tokens = [token for name in location.directories for token in _tokenise(name)]
        label = _find_class(directory_tokens, class_keys)
        labels[path] = label or _find_class(_tokenise(PurePosixPath(path).stem), class_keys)
    return labels if any(labels.values()) else None


def _label_by_level(root: Path, locations: dict[str, Location], class_keys: Collection[str]) -> dict[str, str | None]:
    """Label the files by one directory level, which is chosen from the files at the most common depth.

    A file at another depth is labelled by whichever of its directories names a class.
    """
    chains = [location.directories for location in locations.values()]
    depth_counts = Counter(len(chain) for chain in chains if chain)
    if not depth_counts:
        raise EmospikeError(
            f"{root}: the files have no labels; put them in one directory per class, or write a manifest"
        )
    depth = max(depth_counts, key=lambda depth: (depth_counts[depth], depth))
    typical_chains = [chain for chain in chains if len(chain) == depth]
    levels = [Counter(chain[level] for chain in typical_chains) for level in range(depth)]
    class_level = _choose_class_level(root, levels, class_keys, list(locations))
    all_keys = {*map(get_label_key, levels[class_level]), *class_keys, *_KNOWN_CLASSES}
    labels = {
        chain: chain[class_level] if len(chain) == depth else _find_class(chain, all_keys) for chain in set(chains)
    }
    return {path: labels[location.directories] for path, location in locations.items()}


def _choose_class_level(root: Path, levels: list[Counter[str]], class_keys: Collection[str], files: list[str]) -> int:
    """Return the index of the level that holds the classes. Each of `levels` counts the files per directory name."""
    varying_levels = [level for level, names in enumerate(levels) if len(names) > 1]
    named_levels = [level for level, names in enumerate(levels) if _contains_class(names, class_keys)]
    emotion_levels = [level for level, names in enumerate(levels) if _contains_class(names, _KNOWN_CLASSES)]
    unexplained_levels = [level for level in varying_levels if any(map(may_be_person, levels[level]))]
    candidates = (
        named_levels
        or [level for level in emotion_levels if level in varying_levels]
        or emotion_levels[-1:]
        or [level for level in unexplained_levels if not all(map(is_person_id, levels[level]))]
        or varying_levels
        or [len(levels) - 1]
    )
    if len(candidates) > 1:
        options = "; or ".join(_format_classes_option(levels[level]) for level in candidates)
        raise EmospikeError(f"{root}: can't tell the class in '{files[0]}'. Give {options}")
    if not named_levels and not emotion_levels:
        _require_plausible_classes(root, levels[candidates[0]], files)
    return candidates[0]


def _require_plausible_classes(root: Path, names: Counter[str], files: list[str]) -> None:
    """Raise if the directories `names`, none of which is an emotion, are as likely to be something else."""
    advice = "give each file's label in a manifest with the header path,label,subject"
    if all(is_person_id(name) or re.fullmatch("[A-Z]{2}", name) for name in names):
        raise _create_ambiguity_error(root, names, "may be people", advice)
    if not any(map(may_be_person, names)) or all(re.search("train|test|val", name.lower()) for name in names):
        raise _create_ambiguity_error(root, names, "may be parts or versions of the corpus", advice)
    if token_fields := _list_token_fields(names):
        options = "; or ".join(map(_format_classes_option, [*token_fields, names]))
        raise EmospikeError(f"{root}: can't tell which part of '{min(names)}' is the class. Give {options}")
    common_words = _find_common_words(files)
    emotion_prefixes = sorted(word for word in common_words if any(emotion.startswith(word) for emotion in EMOTIONS))
    if len(common_words & set(EMOTIONS)) > 1 or len(emotion_prefixes) > 2:
        problem = "may be people, since each holds files named after several emotions"
        raise _create_ambiguity_error(root, names, problem, f"give --classes {','.join(emotion_prefixes)}, or {advice}")


def _find_common_words(files: list[str]) -> set[str]:
    """Return the lower-case words that occur in some file name of every directory."""
    words_by_directory: dict[str, set[str]] = defaultdict(set)
    for path in files:
        directory, _, file_name = path.lower().rpartition("/")
        words_by_directory[directory].update(re.findall("[a-z]+", file_name.rpartition(".")[0]))
    return set.intersection(*words_by_directory.values())


def _list_token_fields(names: Counter[str]) -> list[Counter[str]]:
    """Return the file counts of each token position whose values recur, as both do in `P01_angry`."""
    tokens = {name: _tokenise(name) for name in names}
    min_token_count = min(map(len, tokens.values()))
    if min_token_count < 2:
        return []
    fields: list[Counter[str]] = []
    for index in [*range(min_token_count), -1]:
        counts = Counter(tokens[name][index] for name in names.elements())
        if 1 < len(counts) < len(names) and counts not in fields:
            fields.append(counts)
    return sorted(fields, key=lambda counts: not _contains_class(counts, _KNOWN_CLASSES))


def regroup_rows(root: Path, rows: list[Row], class_keys: Collection[str], has_fixed_directories: bool) -> list[Row]:
    """Return a known corpus's `rows` with the splits and labels of the directories that the user sorted its files into.

    With `has_fixed_directories`, the directories are the corpus's, so they never replace its labels.
    """
    skipped_rows = [row for row in rows if "reason" in row]
    rows = [row for row in rows if "reason" not in row]
    locations = _locate_files(root, [row["path"] for row in rows])
    splits = {location.split for location in locations.values() if location.split}
    if len(splits) > 1:
        rows = [row | {"split": locations[row["path"]].split} for row in rows]
    if not has_fixed_directories:
        rows = _relabel_rows(root, rows, locations, class_keys)
    return rows + skipped_rows


def _relabel_rows(
    root: Path, rows: list[Row], locations: dict[str, Location], class_keys: Collection[str]
) -> list[Row]:
    """Label `rows` by the outermost directory level that holds the user's classes, if there is one."""
    chains = [locations[row["path"]].directories for row in rows]
    for level in range(max(map(len, chains), default=0)):
        names = [chain[level] if level < len(chain) else "" for chain in chains]
        if _are_user_classes(root, names, rows, class_keys):
            return [
                row | ({"label": name} if name else {"reason": UNCLASSIFIED_REASON})
                for row, name in zip(rows, names, strict=True)
            ]
    return rows


def _are_user_classes(root: Path, names: list[str], rows: list[Row], class_keys: Collection[str]) -> bool:
    """Return whether the directory `names`, one for each of `rows`, are classes. Raise if that is ambiguous."""
    directories = Counter(filter(None, names))
    if len(directories) < 2:
        return False
    if _contains_class(directories, {*class_keys, *_KNOWN_CLASSES}):
        return True
    if all(not may_be_person(name) or is_person_id(name) or _CORPUS_DIRECTORY.search(name) for name in directories):
        return False
    subjects = [row.get("subject", "") for row in rows]
    if _is_function_of(subjects, names) and len(set(subjects)) > 1:
        return False  # no two subjects share a directory
    labels = [row.get("label", "") for row in rows]
    are_numbers = all(map(str.isdecimal, directories))
    if _is_function_of(names, labels):
        # The directories group the corpus's emotions, unless they are only the emotions' numeric codes.
        return not (are_numbers and _is_function_of(labels, names))
    if class_keys or are_numbers:
        return False
    advice = f"name the corpus's: {_format_classes_option(Counter(labels))}"
    raise _create_ambiguity_error(root, directories, "may or may not be your classes", advice)


def _is_function_of(outputs: list[str], inputs: list[str]) -> bool:
    """Return whether equal `inputs` always have equal `outputs`."""
    return len(set(zip(inputs, outputs, strict=True))) == len(set(inputs))


def _create_ambiguity_error(root: Path, names: Counter[str], problem: str, advice: str) -> EmospikeError:
    return EmospikeError(
        f"{root}: directories such as {min(names)} {problem}. "
        f"If they are classes, give {_format_classes_option(names)}; if not, {advice}"
    )


def _format_classes_option(file_counts: Counter[str]) -> str:
    min_count = min(file_counts.values())
    max_count = max(file_counts.values())
    sizes = str(min_count) if min_count == max_count else f"{min_count} to {max_count}"
    return f"--classes {shlex.quote(','.join(sorted(file_counts)))} ({len(file_counts)} classes of {sizes} files)"


def _tokenise(name: str) -> list[str]:
    """Split at separators, at an inner capital, and after the number of an id: `P01Angry_2` has three tokens."""
    return [token for token in re.split(r"[\s_.-]+|(?<=[a-z])(?=[A-Z])|(?<=\d)(?=[^\W\d_]{3})", name) if token]


def _find_class(names: Iterable[str], class_keys: Collection[str]) -> str | None:
    """Return the class in `names`, with or without a number after it. Return None if there are none or several."""
    spellings_by_key = {}
    for name in names:
        for spelling in (name.rstrip("0123456789"), name):
            key = get_label_key(spelling)
            if key in class_keys:
                spellings_by_key[key] = spelling
    return next(iter(spellings_by_key.values())) if len(spellings_by_key) == 1 else None


def _contains_class(names: Iterable[str], class_keys: Collection[str]) -> bool:
    return any(get_label_key(name) in class_keys for name in names)


def _locate_files(root: Path, files: list[str]) -> dict[str, Location]:
    parents = {path: path.rpartition("/")[0] for path in files}
    chains = {parent: PurePosixPath(parent).parts[len(root.parts) :] for parent in set(parents.values())}
    splits = _find_split_directories(chains.values())
    locations = {parent: _locate_directory(chain, splits) for parent, chain in chains.items()}
    return {path: locations[parent] for path, parent in parents.items()}


def _find_split_directories(chains: Iterable[tuple[str, ...]]) -> dict[tuple[str, ...], str]:
    """Return the split of each directory that names one, keyed by the directory's path components.

    At least half of a directory's children must name a split for any of them to count: among people, `Dev` is a name.
    """
    children: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for chain in chains:
        for level, name in enumerate(chain):
            children[chain[:level]].add(name)
    splits: dict[tuple[str, ...], str] = {}
    for parent, names in children.items():
        split_count = sum(parse_split_name(name) is not None for name in names)
        if 2 * split_count >= len(names):
            splits |= {(*parent, name): split for name, split in resolve_split_names(names).items()}
    return splits


def _locate_directory(chain: tuple[str, ...], splits: dict[tuple[str, ...], str]) -> Location:
    for level in reversed(range(len(chain))):
        if split := splits.get(chain[: level + 1]):
            return Location(split, tuple(name for name in chain if name != chain[level]))
    return Location(None, chain)
