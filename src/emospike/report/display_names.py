"""The names of a study's models, corpora and conditions in tables, figures and file names."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import PurePath
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from emospike.evaluation.results import Study
    from emospike.evaluation.results_schema import IntervalScores, Setup

Metric = Literal["uar", "war"]
METRICS: tuple[Metric, ...] = ("uar", "war")
MAX_SLUG_BYTES = 100
# The most path components that a corpus's short name may have.
_MAX_NAME_DEPTH = 3


class DisplayNames:
    """Formats the names in one study. `corpora` maps each corpus's full name to its short name."""

    def __init__(self, study: "Study", model_labels: Iterable[str] = ()) -> None:
        """`model_labels` lists the models of all the studies in a report, so that they share their styles."""
        self._model_labels = list(dict.fromkeys([*model_labels, *(result["model"] for result in study.results)]))
        self.models = study.models
        self.is_synthetic = study.results[0]["synthetic"]
        self.corpora = _shorten_paths({name for result in study.results for name in (result["train"], result["test"])})

    def get_model_index(self, label: str) -> int:
        """Return the index of the style that the model `label` has in every figure."""
        return self._model_labels.index(label)

    def format_model(self, label: str) -> str:
        """Return the model's `label`, with its preset added if the label names only the model type."""
        description = self.models.get(label, {})
        name, grid_point = split_label(label)
        preset = description.get("preset", "default")
        if name != description.get("model") or preset == "default":
            return label
        return f"{name}:{preset}, {grid_point}" if grid_point else f"{name}:{preset}"

    def format_data(self, setup: "Setup") -> str:
        """Return the short name of the corpus of `setup`, or `TRAIN → TEST` if it has two."""
        train = self.corpora[setup["train"]]
        test = self.corpora[setup["test"]]
        return train if train == test else f"{train} → {test}"

    def format_subtitle(self, setup: "Setup", shares_subjects: bool | None, condition: str = "no noise") -> str:
        """Return the data of `setup`, its caveats, and `condition` unless it is empty, for a caption."""
        caveats = []
        if self.is_synthetic:
            caveats.append("synthetic")
        if shares_subjects:
            caveats.append("shares subjects")
        data = self.format_data(setup)
        if caveats:
            data += f" ({', '.join(caveats)})"
        return ", ".join(part for part in (data, condition) if part)


def mark_synthetic(text: str, is_synthetic: bool) -> str:
    """Return `text`, followed by `(synthetic)` if `is_synthetic`."""
    return f"{text} (synthetic)" if is_synthetic else text


def is_clean(setup: "Setup") -> bool:
    """Return whether `setup` has neither noise nor a lesion."""
    return not setup["noise"] and not setup["lesion"]


def get_interval(scores: "IntervalScores", metric: Metric) -> list[float] | None:
    """Return the 95% interval of `metric` in `scores`, or None if it has none."""
    return scores["uar_interval"] if metric == "uar" else scores["war_interval"]


def split_label(label: str) -> tuple[str, str]:
    """Split a `label` such as `seen, clip=E4-S0` into the model name and the grid point, which may be empty."""
    match = re.fullmatch(r"(.*?), ([\w.-]+=.*)", label)
    return (match[1], match[2]) if match else (label, "")


def slugify(text: str) -> str:
    """Return `text` in a form that is safe in a file name on any system, and in LaTeX's `\\input`."""
    words = re.findall(r"[^\W_]+", text.replace("→", " to ").lower())
    truncated = "-".join(words).encode()[:MAX_SLUG_BYTES]
    return truncated.decode(errors="ignore").strip("-")


def _shorten_paths(names: set[str]) -> dict[str, str]:
    """Map each name to the fewest trailing path components that distinguish it, or else to itself."""
    components = {name: _split_corpus_path(name) for name in names}
    short_names: dict[str, str] = {}
    for depth in range(1, _MAX_NAME_DEPTH + 1):
        suffixes = {name: "/".join(parts[-depth:]) for name, parts in components.items()}
        counts = Counter(suffixes.values())
        for name, suffix in suffixes.items():
            if suffix and counts[suffix] == 1:
                short_names.setdefault(name, suffix)
    return {name: short_names.get(name, name) for name in names}


def _split_corpus_path(name: str) -> tuple[str, ...]:
    """Return the path's components, without a data file's extension or a final `manifest`."""
    path = PurePath(re.sub(r"(?i)\.(zip|csv|tsv|xlsx|npz)$", "", name))
    if path.name.lower() == "manifest" and path.parent.name:
        return path.parent.parts
    return path.parts
