"""Parse a Prophesee header. Values that it omits are inferred from its `system_ID`, as OpenEB infers them."""

import re
from typing import NamedTuple

from emospike.io.events.records import read_header

VGA, HD = (640, 480), (1280, 720)
# Each system's default EVT version and sensor size.
_DEFAULTS_BY_SYSTEM_ID = {
    **dict.fromkeys([0x15, 0x17, 0x19, 0x1C, 0x1D, 0x21, 0x22, 0x23, 0x29, 0x97, 0x99, 0xA1, 0xA2], ("2", VGA)),
    **dict.fromkeys([0x1A, 0x1F, 0x27], ("2", HD)),
    **dict.fromkeys([0x1E, 0x2E, 0x30, 0x31, 0x32], ("3", HD)),
    0x28: ("3", VGA),
}
# Systems with a lower id write the upper half of an EVT 2.1 word first.
FIRST_LITTLE_ENDIAN_SYSTEM = 0x37
# Older headers name the sensor's plugin, but not its size.
_SIZES_BY_PLUGIN = {"gen3": VGA, "gen31": VGA, "gen4": HD, "gen41": HD}


class PropheseeHeader(NamedTuple):
    byte_count: int
    # "2", "21", "3" or "4".
    version: str | None
    size: tuple[int, int] | None
    has_legacy_word_order: bool


def read_prophesee_header(path: str) -> PropheseeHeader:
    """Return the header of the RAW or DAT file at `path`."""
    content = read_header(path, b"%", rb"% end\s")
    text = content.decode("latin-1").lower()

    def find_value(pattern: str) -> str | None:
        match = re.search(pattern, text)
        return match[1] if match else None

    system_id = int(find_value(r"% *system_id +(\d+)") or 0)
    default_version, default_size = _DEFAULTS_BY_SYSTEM_ID.get(system_id, (None, None))
    declared_version = find_value(r"% *(?:evt +|format +evt)(2\.?1|\d)")
    width = find_value(r"% geometry +(\d+)x\d+") or find_value(r"\bwidth[ =](\d+)")
    height = find_value(r"% geometry +\d+x(\d+)") or find_value(r"\bheight[ =](\d+)")
    plugin_size = _SIZES_BY_PLUGIN.get(find_value(r"plugin_name +hal_plugin_([a-z0-9]+)") or "")
    endianness = find_value(r"endianness[ =]+(\w+)")
    return PropheseeHeader(
        byte_count=len(content),
        version=declared_version.replace(".", "") if declared_version else default_version,
        size=(int(width), int(height)) if width and height else plugin_size or default_size,
        has_legacy_word_order=endianness == "legacy" if endianness else 0 < system_id < FIRST_LITTLE_ENDIAN_SYSTEM,
    )
