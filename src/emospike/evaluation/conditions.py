"""The conditions under which a trained model is tested: clean, with a noise, or with a lesion."""

from collections.abc import Iterable
from typing import NamedTuple

from emospike.data.modalities import Modality
from emospike.errors import EmospikeError
from emospike.models.diagnostics import LESION_PARTS
from emospike.preprocessing.noise.registry import Noise


class Condition(NamedTuple):
    """A test condition. `noise` and `lesion` are `KIND:LEVEL` as the user typed it, or None."""

    noise: str | None = None
    lesion: str | None = None


def list_conditions(noises: str | Iterable[str], lesions: str | Iterable[str], modality: Modality) -> list[Condition]:
    """Return the clean condition, then one for each level of `noises` and `lesions`. `white:0,10` has two levels."""
    conditions = [Condition()]
    for noise in _expand_levels(noises):
        modality.check_noise(Noise.parse(noise).kind)
        conditions.append(Condition(noise=noise))
    for lesion in _expand_levels(lesions):
        parse_lesion(lesion)
        conditions.append(Condition(lesion=lesion))
    return conditions


def parse_lesion(text: str) -> tuple[str, float]:
    """Parse `text`, such as `neurons:0.2`, into the part to remove and a fraction from 0 to 1."""
    part, _, fraction = text.lower().partition(":")
    is_number = fraction.replace(".", "", 1).isdecimal()
    if part not in LESION_PARTS or not is_number or float(fraction) > 1:
        raise EmospikeError(f"lesion '{text}': write neurons:FRACTION or synapses:FRACTION, from 0 to 1")
    return part, float(fraction)


def _expand_levels(specs: str | Iterable[str]) -> list[str]:
    """Expand `white:0,10` to `white:0` and `white:10`, and drop duplicates."""
    if isinstance(specs, str):
        specs = [specs]
    expanded = []
    for spec in specs:
        kind = ""
        for item in spec.split(","):
            item = item.strip()
            if kind and ":" not in item:
                item = f"{kind}:{item}"
            expanded.append(item)
            kind = item.partition(":")[0]
    return list(dict.fromkeys(expanded))
