"""The layouts of known corpora. To add one, write a module like `emodb` and list it in `CORPORA`.

A module has a `NAME` and a function `scan(files, modality)`, which yields a `Row` for each file that it recognises.
It may also define:

- `SUBJECT_PATTERN`, a regular expression whose first group captures the subject in a path, even if the file has been
  slightly renamed or moved into another layout.
- `HAS_FIXED_DIRECTORIES = True`, if the corpus defines its directories, so that they are never a user's classes.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from emospike.data.corpora import (
    ckplus,
    cremad,
    emodb,
    enterface,
    fer2013,
    ferplus,
    jaffe,
    rafdb,
    ravdess,
    savee,
    see,
    tess,
)

CORPORA = [see, ravdess, emodb, cremad, tess, savee, enterface, jaffe, ckplus, ferplus, rafdb, fer2013]


class CorpusSubject(NamedTuple):
    """A subject of a known corpus."""

    corpus: str
    subject: str


def find_corpus_subjects(paths: Iterable[str]) -> dict[str, CorpusSubject]:
    """Return the subject of each of `paths` that follows a known corpus's naming. The first match in `CORPORA` wins."""
    patterns = {
        corpus.NAME: re.compile(corpus.SUBJECT_PATTERN, re.IGNORECASE)
        for corpus in CORPORA
        if hasattr(corpus, "SUBJECT_PATTERN")
    }
    subjects = {}
    for path in filter(None, paths):
        last_components = "/".join(path.replace("\\", "/").split("/")[-4:])
        for corpus_name, pattern in patterns.items():
            if match := pattern.search(last_components):
                subjects[path] = CorpusSubject(corpus_name, match[1].upper())
                break
    return subjects
