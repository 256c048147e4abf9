"""The registry of noise kinds, and `Noise`, which is a kind with a level, written `KIND:LEVEL`.

To add a kind, write its function and decorate it with `register_noise`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from emospike.errors import EmospikeError

SampleType = Literal["image", "audio", "events"]


class NoiseKind(NamedTuple):
    function: Callable[..., Any]
    sample_type: SampleType
    min_level: float
    max_level: float
    needs_voices: bool


NOISE_KINDS: dict[str, NoiseKind] = {}


def register_noise[Function: Callable[..., Any]](
    name: str, sample_type: SampleType, min_level: float, max_level: float, needs_voices: bool = False
) -> Callable[[Function], Function]:
    """Return a decorator that registers `function(sample, level, rng)` as the noise kind `name`.

    The function returns a noisy copy of a decoded sample of `sample_type`, for a level from `min_level` to `max_level`.
    With `needs_voices`, its fourth argument is an iterable of other clips, which are decoded as it is consumed.
    """

    def add_function(function: Function) -> Function:
        NOISE_KINDS[name] = NoiseKind(function, sample_type, min_level, max_level, needs_voices)
        return function

    return add_function


def list_noise_kinds(sample_type: SampleType) -> tuple[str, ...]:
    """Return the names of the kinds that apply to `sample_type`, in order of registration."""
    return tuple(name for name, kind in NOISE_KINDS.items() if kind.sample_type == sample_type)


@dataclass(frozen=True)
class Noise:
    """The name of a registered noise kind, and a level in that kind's unit."""

    kind: str
    level: float

    @classmethod
    def parse(cls, text: str) -> "Noise":
        """Parse `text` as `KIND:LEVEL`. Raises `EmospikeError` for an unknown kind or a level outside its range."""
        name, _, level_text = text.lower().partition(":")
        if name not in NOISE_KINDS:
            raise EmospikeError(f"noise '{text}': the kinds are {', '.join(NOISE_KINDS)}")
        try:
            level = float(level_text)
        except ValueError:
            raise EmospikeError(f"noise '{text}': write KIND:LEVEL, as in white:10") from None
        kind = NOISE_KINDS[name]
        if not kind.min_level <= level <= kind.max_level:
            raise EmospikeError(f"noise '{text}': the level must lie between {kind.min_level} and {kind.max_level}")
        return cls(name, level)

    @property
    def needs_voices(self) -> bool:
        """Whether `apply` uses its `voices`."""
        return self.kind in NOISE_KINDS and NOISE_KINDS[self.kind].needs_voices

    def apply(self, sample: Any, rng: np.random.Generator, voices: Iterable[np.ndarray] = ()) -> Any:
        """Return a noisy copy of `sample`: an image, a waveform or an `EyeRecording`. `voices` are clips for babble."""
        kind = NOISE_KINDS[self.kind]
        if kind.needs_voices:
            return kind.function(sample, self.level, rng, voices)
        return kind.function(sample, self.level, rng)
