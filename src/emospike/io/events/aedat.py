"""Choose the reader of an AEDAT file by its first line, since every version may have the suffix `.aedat`."""

import re

from emospike.errors import SampleError
from emospike.io.events.aedat2 import read_aedat2
from emospike.io.events.aedat3 import read_aedat3
from emospike.io.events.aedat4 import read_aedat4
from emospike.io.events.inivation import read_chip_file
from emospike.io.events.recording import EyeRecording
from emospike.io.events.records import read_header


def read_aedat(path: str) -> EyeRecording:
    """Read the AEDAT 2.0, 3.1 or 4 file at `path`."""
    return read_legacy_aedat(path) or read_aedat4(path)


def read_legacy_aedat(path: str) -> EyeRecording | None:
    """Read the AEDAT 2.0 or 3.1 file at `path`. Return None if its header declares no AEDAT version below 4."""
    header = read_header(path, b"#", rb"#!END-HEADER|#End Of ASCII Header|#!AER-DAT4")
    version_match = re.match(rb"#!AER-DAT([0-3]\.\d)", header)
    if not version_match:
        return None
    version = version_match[1].decode()
    if version not in ("2.0", "3.1"):
        raise SampleError(f"in AEDAT {version}, which emospike doesn't read; convert it to AEDAT 4 with iniVation's DV")
    format_match = re.search(rb"(?m)^#Format: *(\S+)", header)
    if format_match and format_match[1] != b"RAW":
        raise SampleError(f"its packets are in the format {format_match[1].decode('latin-1')}; emospike reads only RAW")
    chip_name = _parse_chip_name(header) or read_chip_file(path)
    if version == "2.0":
        return read_aedat2(path, header, chip_name)
    return read_aedat3(path, len(header), chip_name)


def _parse_chip_name(header: bytes) -> str | None:
    # A file that was replayed and logged again has the source "File", and its camera's name on a `#-Source` line.
    for name in re.findall(rb"(?m)^#(?: *AEChip|-?Source \d+): *(\S+)", header):
        if name != b"File":
            return name.decode("latin-1")
    return None
