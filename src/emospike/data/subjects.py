"""Normalise, merge and match the names of people.

A *subject* is known to be a person. A *person key* identifies whatever may be one person. It lists that person's
names, separated by `|`, each prefixed with its corpus if that is known: `RAVDESS:1|RAVDESS:anna`.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

from emospike.data.connected_components import find_connected_components

# Regular expression alternatives for the word before a subject's number, as in `Actor_01`.
SUBJECT_PREFIXES = "actor|actress|speaker|spk|subject|subj|sub|participant|person|volunteer|patient"


def normalise_subject_name(name: str) -> str:
    """Return a form of `name` that is equal for `P_03` and `p3`, for `1.0` and `01`, and for any Unicode encoding."""
    text = unicodedata.normalize("NFKC", name).casefold().strip().lstrip("'#")
    text = "".join(character for character in text if unicodedata.category(character) != "Cf")  # invisible characters
    text = re.sub(r"^(\d+)[.,]0+$", r"\1", text)
    text = re.sub(r"\d+", _normalise_digits, text)
    text = re.sub(r"[\s_.:|\-\u2010-\u2015]+", ".", text)
    # A separator is significant only between two digits.
    return re.sub(r"(?<!\d)\.|\.(?!\d)", "", text) or "?"


@lru_cache(2**16)
def get_person_key(name: str, corpus: str | None = None) -> str:
    """Return the person key for `name` in `corpus`.

    It merges more names than `normalise_subject_name` does: `Actor_01` may be `1`, and `José` may be `Jose`.
    """
    decomposed = unicodedata.normalize("NFD", normalise_subject_name(name))
    unaccented = re.sub("[\u0300-\u036f]", "", decomposed)
    key = re.sub(rf"^(?:{SUBJECT_PREFIXES})(?=\d)", "", unaccented)
    return f"{corpus}:{key}" if corpus else key


def unify_spellings(names: Sequence[str]) -> list[str]:
    """Replace each of `names` with the first one that normalises equally. An empty name stays empty."""
    first_spellings: dict[str, str] = {}
    replacements = {"": ""}
    for name in names:
        if name not in replacements:
            spelling = unicodedata.normalize("NFC", name)
            replacements[name] = first_spellings.setdefault(normalise_subject_name(name), spelling)
    return [replacements[name] for name in names]


def merge_linked_names(names: Sequence[Sequence[str]], link_keys: Sequence[Sequence[str]]) -> list[str]:
    """Return each sample's person key, from its `names` and its non-empty list of `link_keys`.

    Samples that share a link key, directly or through other samples, are one person, who has all of their names.
    """
    indices: dict[str, int] = {}
    edges = set()
    for keys in link_keys:
        for key in keys:
            indices.setdefault(key, len(indices))
        for key in keys[1:]:
            edges.add((indices[keys[0]], indices[key]))
    components = find_connected_components(len(indices), edges).tolist()
    return join_names_by_component(names, [components[indices[keys[0]]] for keys in link_keys])


def join_names_by_component(names: Sequence[Sequence[str]], components: Sequence[int]) -> list[str]:
    """Return, for each list in `names`, a person key with every name that has the same value in `components`."""
    names_by_component: dict[int, set[str]] = defaultdict(set)
    for component, member_names in zip(components, names, strict=True):
        names_by_component[component].update(member_names)
    keys = {component: "|".join(sorted(all_names)) for component, all_names in names_by_component.items()}
    return [keys[component] for component in components]


def match_people(keys: Iterable[str], other_keys: Iterable[str]) -> np.ndarray:
    """Return a mask of the person `keys` that may be a person in `other_keys`.

    A plain name is a valid key. Names from two different known corpora never match.
    """
    corpora_by_name = defaultdict(set)
    for key in set(other_keys):
        for corpus, name in _parse_person_key(key):
            corpora_by_name[name].add(corpus)

    def is_matching_name(corpus: str, name: str) -> bool:
        if name not in corpora_by_name:
            return False
        return not corpus or corpus in corpora_by_name[name] or "" in corpora_by_name[name]

    keys = list(keys)
    matches = {key: any(is_matching_name(corpus, name) for corpus, name in _parse_person_key(key)) for key in set(keys)}
    return np.array([matches[key] for key in keys], bool)


def _normalise_digits(match: re.Match[str]) -> str:
    """Return the matched digits in ASCII, without leading zeros."""
    return "".join(str(int(digit)) for digit in match[0]).lstrip("0") or "0"


def _parse_person_key(key: str) -> list[tuple[str, str]]:
    """Return the (corpus, name) pairs in `key`. An unknown corpus is an empty string."""
    parts = (part.rpartition(":") for part in str(key).split("|") if part)
    return [(corpus, get_person_key(name)) for corpus, _, name in parts]
