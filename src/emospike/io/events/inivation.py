"""iniVation's cameras, by the names that AEDAT headers give them."""

import re
from pathlib import Path
from typing import Literal, NamedTuple

from emospike.errors import SampleError
from emospike.io.files import open_file

# Names the camera of the AEDAT files in its directory and below, where their headers don't.
CHIP_FILE = "aechip.txt"


class Chip(NamedTuple):
    size: tuple[int, int]
    # How AEDAT 2.0 packs an event's address.
    layout: Literal["dvs128", "dvs640", "davis"]


_CHIPS_BY_PATTERN = {
    r"dvs128|tmpdiff128": Chip((128, 128), "dvs128"),
    r"dvs640": Chip((640, 480), "dvs640"),
    r"davis?128": Chip((128, 128), "davis"),
    r"davis?208": Chip((208, 192), "davis"),
    r"davis?240|dvs240|sbret": Chip((240, 180), "davis"),
    r"davis?346|davis(red|blue)": Chip((346, 260), "davis"),
    r"davis?640": Chip((640, 480), "davis"),
}


def find_chip(name: str) -> Chip | None:
    """Return the chip for a `name` such as `DAVIS346B`, or a jAER class such as `eu.seebetter.….DAVIS240C`."""
    model_name = name.rpartition(".")[2]
    for pattern, chip in _CHIPS_BY_PATTERN.items():
        if re.match(pattern, model_name, re.IGNORECASE):
            return chip
    return None


def read_chip_file(path: str) -> str | None:
    """Return the name in the nearest `CHIP_FILE` above `path`, on disk or in a zip."""
    for directory in Path(path).absolute().parents:
        try:
            with open_file((directory / CHIP_FILE).as_posix()) as file:
                return file.read(200).decode("utf-8-sig", "replace").strip()
        except SampleError:
            continue
    return None
