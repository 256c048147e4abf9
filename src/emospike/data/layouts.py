"""Detect the layout of a file, directory or zip archive, and list its samples."""

from collections.abc import Collection, Sequence
from pathlib import Path

from emospike.data.corpora import CORPORA, class_directories, fer2013, ferplus, keras, manifest
from emospike.data.corpora.rows import Row
from emospike.data.labels import get_label_key
from emospike.data.modalities import Modality
from emospike.errors import EmospikeError
from emospike.io.files import DOCUMENT_SUFFIXES, get_file_kind, get_suffix, list_files

MAX_OMITTED_FRACTION = 0.2


def scan_file(path: str) -> tuple[str, list[Row]]:
    """Return the layout name and the rows of the table or .npz file at `path`."""
    if get_suffix(path) == ".npz" and (rows := list(keras.scan(path))):
        return keras.NAME, rows
    if get_file_kind(path) not in ("table", None):
        raise EmospikeError(f"{path}: a single recording is not a dataset; give a directory, a zip or a manifest")
    if rows := list(fer2013.scan([path], None)):
        return fer2013.NAME, rows
    if rows := list(ferplus.scan_votes(path)):
        return ferplus.NAME, rows
    return manifest.NAME, list(manifest.scan(path))


def scan_directory(root: Path, modality: Modality | None, class_keys: Collection[str]) -> tuple[str, list[Row]]:
    """Return the layout name and the rows of the directory or zip archive `root`.

    It is read by its manifest, or else as the known corpora that cover at least half of its media files, or else as
    class directories. `class_keys` holds the label key of each class that the user named, and may be empty.
    """
    files = list_files(root)
    kinds = {path: get_file_kind(path) for path in files}
    tables = [path for path in files if kinds[path] == "table"]
    manifest_path = _find_manifest(root, tables)
    if manifest_path:
        layout = manifest.NAME
        rows = list(manifest.scan(manifest_path))
        files = [path for path in files if path != manifest_path]
    else:
        media_files = [path for path in files if kinds[path] not in (None, "table")]
        # Tables are samples (lists of events) only if they outnumber the other media files.
        if len(tables) > max(len(media_files), 3):
            media_files = tables
        layout, rows = _scan_without_manifest(root, files, media_files, modality, class_keys)
        if not class_keys:
            expected_files = [
                path for path in media_files if kinds[path] != "table" or layout == class_directories.NAME
            ]
            advice = "move them, name the classes with --classes, or list the files in a manifest"
            problem = f"don't fit the layout '{layout}'; {advice}"
            require_few_omitted(str(root), _list_omitted_files(expected_files, rows), len(media_files), problem)

    layout_description = layout if manifest_path else f"{layout} layout"
    for path in set(files) - _get_covered_paths(rows):
        if kinds[path]:
            rows.append({"path": path, "reason": f"not part of the {layout_description}"})
        elif get_suffix(path) not in DOCUMENT_SUFFIXES:
            rows.append({"path": path, "reason": "not a kind of file that emospike reads"})
    return layout, rows


def require_few_omitted(name: str, omitted: Sequence[str], file_count: int, problem: str) -> None:
    """Raise if more than one file, and over `MAX_OMITTED_FRACTION` of `file_count`, would be `omitted`."""
    if len(omitted) > max(1, MAX_OMITTED_FRACTION * file_count):
        raise EmospikeError(f"{name}: {len(omitted)} of {file_count} files, such as {omitted[0]}, {problem}")


def _find_manifest(root: Path, tables: list[str]) -> str | None:
    manifests = [path for path in tables if Path(path).stem.lower() == "manifest"]
    if len(manifests) > 1:
        raise EmospikeError(f"{root}: holds several manifests, such as {manifests[0]} and {manifests[1]}; name one")
    return manifests[0] if manifests else None


def _scan_without_manifest(
    root: Path, files: list[str], media_files: list[str], modality: Modality | None, class_keys: Collection[str]
) -> tuple[str, list[Row]]:
    if result := _scan_known_corpora(root, files, media_files, modality, class_keys):
        return result
    if not media_files:
        raise EmospikeError(f"{root}: holds no images or recordings")
    return class_directories.NAME, list(class_directories.scan(root, media_files, class_keys))


def _scan_known_corpora(
    root: Path, files: list[str], media_files: list[str], modality: Modality | None, class_keys: Collection[str]
) -> tuple[str, list[Row]] | None:
    """Return the joined names and rows of the corpora in `files`, or None to read them as class directories."""
    rows_by_corpus = {corpus: rows for corpus in CORPORA if (rows := list(corpus.scan(files, modality)))}
    covered_count = sum(len(_get_covered_paths(rows)) for rows in rows_by_corpus.values())
    if not rows_by_corpus or 2 * covered_count < len(media_files):
        return None
    all_rows = []
    for corpus, rows in rows_by_corpus.items():
        has_fixed_directories = getattr(corpus, "HAS_FIXED_DIRECTORIES", False)
        for row in class_directories.regroup_rows(root, rows, class_keys, has_fixed_directories):
            if len(rows_by_corpus) > 1:  # two corpora may each have a subject 03
                row |= {"corpus": corpus.NAME, "subject": row.get("subject") and f"{corpus.NAME} {row['subject']}"}
            all_rows.append(row)
    if _has_mixed_class_directory(all_rows, media_files):
        return None
    return " and ".join(corpus.NAME for corpus in rows_by_corpus), all_rows


def _has_mixed_class_directory(rows: list[Row], media_files: list[str]) -> bool:
    """Return whether a directory that is named after its rows' label also holds media files that `rows` would omit."""
    labels = {row["path"].rpartition("/")[0]: row["label"] for row in rows if "label" in row}
    directories = {path.rpartition("/")[0] for path in set(media_files) - _get_covered_paths(rows)}
    return any(
        get_label_key(labels[directory]) == get_label_key(directory.rpartition("/")[2])
        for directory in directories & set(labels)
    )


def _list_omitted_files(files: list[str], rows: list[Row]) -> list[str]:
    unclassified = {row["path"] for row in rows if row.get("reason") == class_directories.UNCLASSIFIED_REASON}
    uncovered = set(files) - _get_covered_paths(rows)
    return sorted(unclassified | uncovered)


def _get_covered_paths(rows: list[Row]) -> set[str]:
    return {path for row in rows for path in [row["path"], *row.get("uses", [])]}
