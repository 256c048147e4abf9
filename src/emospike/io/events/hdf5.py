"""Read events from HDF5: Prophesee's `CD/events`, or arrays in any group that are named as in an `.npz`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from emospike.errors import SampleError
from emospike.io.events.arrays import AUXILIARY_NAMES, convert_named_arrays
from emospike.io.events.columns import find_event_columns
from emospike.io.events.lazy_arrays import LazyArray
from emospike.io.events.recording import EyeRecording
from emospike.io.files import open_file
from emospike.utils.threads import split_range

if TYPE_CHECKING:
    import h5py


def read_hdf5(path: str) -> EyeRecording:
    """Read the HDF5 file at `path`, which must hold exactly one set of events."""
    import h5py

    with _open_hdf5(path) as file:
        node_names: list[str] = []
        file.visit(node_names.append)  # `visit` does not follow links to other files
        event_node, datasets = _find_event_node(file, node_names)
        arrays: dict[str, np.ndarray | LazyArray] = {}
        for name, dataset in datasets.items():
            arrays[name] = _create_lazy_array(path, dataset)
        for node in (file, event_node.parent, event_node):  # later nodes take precedence
            arrays |= _read_attributes(node.attrs)
            if isinstance(node, h5py.Group):
                arrays |= _read_auxiliary_datasets(path, node, node_names)
    return convert_named_arrays(arrays)


@contextmanager
def _open_hdf5(path: str) -> "Iterator[h5py.File]":
    import h5py
    import hdf5plugin  # noqa: F401  (registers Blosc, Zstandard and the like, which DSEC and others use)

    try:
        with open_file(path) as file:
            source = path if Path(path).is_file() else file
            with h5py.File(source, "r", locking=False) as hdf5_file:
                yield hdf5_file
    except (OSError, KeyError, RuntimeError, TypeError) as error:
        raise SampleError(f"not an HDF5 file, or a damaged one ({error})") from None


def _find_event_node(file: "h5py.File", node_names: list[str]) -> "tuple[h5py.HLObject, dict[str, h5py.Dataset]]":
    """Return the only group or dataset that holds events, and its event datasets by name."""
    candidates = []
    for name in ["/", *node_names]:
        node = file.get(name)
        datasets = _get_event_datasets(node)
        if datasets:
            candidates.append((node, datasets))
    if not candidates:
        raise SampleError(
            "found no events in it: arrays t, x, y and p, a table of those fields, or `events` in four columns"
        )
    if len(candidates) > 1:
        names = " and ".join(node.name for node, _ in candidates)
        raise SampleError(f"holds several lists of events, {names}; save one in a file of its own")
    return candidates[0]


def _get_event_datasets(node: "h5py.HLObject") -> "dict[str, h5py.Dataset]":
    """Return `node` if it is a table of events, or its t, x, y and p if it is a group of them, or else nothing."""
    import h5py

    if isinstance(node, h5py.Dataset):
        is_four_column_table = node.name.lower().endswith("events") and (node.shape or ())[1:] == (4,)
        return {"events": node} if is_four_column_table or find_event_columns(node.dtype.names or ()) else {}
    names = [name for name in node if isinstance(node.get(name, getlink=True), h5py.HardLink)]
    names = [name for name in names if isinstance(node[name], h5py.Dataset)]
    indices = find_event_columns(names) or []
    return {names[index]: node[names[index]] for index in indices}


def _read_attributes(attributes: "h5py.AttributeManager") -> dict[str, np.ndarray]:
    metadata = {name: _convert_to_array(attributes[name]) for name in AUXILIARY_NAMES if name in attributes}
    if "geometry" in attributes:  # written by Prophesee, whose times are microseconds
        match = re.fullmatch(r"(\d+)x(\d+)", str(_convert_to_array(attributes["geometry"])))
        if match:
            metadata["width"] = np.array(int(match[1]))
            metadata["height"] = np.array(int(match[2]))
        if metadata:
            metadata.setdefault("time_unit", np.array("us"))
    return metadata


def _read_auxiliary_datasets(
    path: str, group: "h5py.Group", node_names: list[str]
) -> dict[str, np.ndarray | LazyArray]:
    """Return the datasets of `group` that have one of `AUXILIARY_NAMES`. Links are not in `node_names`."""
    import h5py

    arrays: dict[str, np.ndarray | LazyArray] = {}
    for name in AUXILIARY_NAMES:
        if f"{group.name}/{name}".lstrip("/") in node_names and isinstance(group[name], h5py.Dataset):
            dataset = group[name]
            arrays[name] = _create_lazy_array(path, dataset) if name == "frames" else _convert_to_array(dataset[()])
    return arrays


def _convert_to_array(value: object) -> np.ndarray:
    return np.asarray(value.decode(errors="replace") if isinstance(value, bytes) else value)


def _create_lazy_array(path: str, dataset: "h5py.Dataset") -> LazyArray:
    from emospike.io.events import ecf

    if dataset.external or dataset.is_virtual:
        raise SampleError(f"{dataset.name} is stored in another file; save a copy that holds its own events")
    properties = dataset.id.get_create_plist()
    filter_ids = [properties.get_filter(index)[0] for index in range(properties.get_nfilters())]
    if ecf.HDF5_FILTER_ID in filter_ids:
        return LazyArray(dataset.shape, ecf.EVENT_DTYPE, partial(_read_ecf_chunks, path, dataset.name))
    return LazyArray(dataset.shape or (), dataset.dtype, partial(_read_chunks, path, dataset.name))


def _read_chunks(path: str, dataset_name: str, row_count: int) -> Iterator[np.ndarray]:
    with _open_hdf5(path) as file:
        for span in split_range(len(file[dataset_name]), row_count):
            yield file[dataset_name][span]


def _read_ecf_chunks(path: str, dataset_name: str, row_count: int) -> Iterator[np.ndarray]:
    """Yield `row_count` events at a time, whatever the size of the stored chunks."""
    from emospike.io.events import ecf

    with _open_hdf5(path) as file:
        dataset = file[dataset_name]
        (stored_chunk_size,) = dataset.chunks
        for span in split_range(len(dataset), row_count):
            aligned_start = span.start - span.start % stored_chunk_size
            decoded_chunks = []
            for start in range(aligned_start, span.stop, stored_chunk_size):
                _, compressed = dataset.id.read_direct_chunk((start,))
                decoded_chunks.append(ecf.decode_chunk(compressed))
            events = np.concatenate(decoded_chunks)
            if len(events) < span.stop - aligned_start:
                raise SampleError(f"damaged: it holds fewer than the {len(dataset):,} events that it declares")
            yield events[span.start - aligned_start : span.stop - aligned_start]
