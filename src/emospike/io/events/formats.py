"""The table of event file formats. To add a format, write its reader in a new module and list its suffixes here."""

from collections.abc import Callable

from emospike.io.events.aedat import read_aedat
from emospike.io.events.arrays import read_numpy_events
from emospike.io.events.faery_formats import read_dat, read_event_stream, read_raw
from emospike.io.events.hdf5 import read_hdf5
from emospike.io.events.nmnist import read_nmnist
from emospike.io.events.recording import EyeRecording
from emospike.io.files import get_suffix

# `get_file_kind` reports "events" for these suffixes.
READERS_BY_SUFFIX: dict[str, Callable[[str], EyeRecording]] = {
    ".aedat": read_aedat,
    ".aedat2": read_aedat,
    ".aedat3": read_aedat,
    ".aedat4": read_aedat,
    ".bin": read_nmnist,
    ".dat": read_dat,
    ".es": read_event_stream,
    ".h5": read_hdf5,
    ".hdf5": read_hdf5,
    ".npy": read_numpy_events,
    ".npz": read_numpy_events,
    ".raw": read_raw,
}


def read_event_file(path: str) -> EyeRecording:
    """Read the file at `path` with the reader for its suffix. Any other suffix is tried as AEDAT."""
    reader = READERS_BY_SUFFIX.get(get_suffix(path), read_aedat)
    return reader(path)
