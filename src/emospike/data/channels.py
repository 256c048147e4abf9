"""Select the audio channels to classify separately, as when each speaker in a call has one channel."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from emospike.data.modalities import SPEECH
from emospike.data.samples import decode_sample, get_waveform_and_rate
from emospike.errors import EmospikeError, SampleError
from emospike.io.audio import SAMPLE_RATE, create_soundtrack, iterate_mono_blocks
from emospike.io.files import get_file_kind
from emospike.io.soundtracks import Soundtrack, open_soundtrack

# A 1-based channel number, "each", "mix", or None for "each" only if the channels hold different speakers.
ChannelChoice = int | str | None
WINDOWS_PER_SECOND = 20
# A channel dominates another where its level, relative to its own maximum, is this many times the other's.
DOMINANCE_RATIO = 10
# Two channels hold different speakers if each dominates the other for this long.
MIN_DOMINANCE_SECONDS = 0.3
# A channel holds only crosstalk where another's peak level over `CROSSTALK_WINDOWS` is this many times its own.
CROSSTALK_RATIO = 20
CROSSTALK_WINDOWS = 7


class Channel(NamedTuple):
    """A selected channel: its 1-based `number`, and for each window whether it holds only crosstalk."""

    number: int
    is_crosstalk: np.ndarray


def check_channel_choice(choice: ChannelChoice) -> None:
    """Raise `EmospikeError` unless `choice` is a valid `ChannelChoice`."""
    is_channel_number = isinstance(choice, int) and choice >= 1
    if not is_channel_number and choice not in (None, "each", "mix"):
        raise EmospikeError(f"channel {choice!r}: give a number from 1, each or mix")


def select_channels(sample: Any, choice: ChannelChoice) -> list[Channel]:
    """Return the channels of `sample` to classify separately, or an empty list to classify their mix."""
    if choice == "mix":
        return []
    with _open_sample(sample) as soundtrack:
        channel_count = soundtrack.channel_count
        if isinstance(choice, int) and choice > channel_count:
            raise SampleError(f"has no channel {choice}; its channel count is {channel_count}")
        levels = _measure_levels(soundtrack) if channel_count > 1 else np.zeros((1, 0))
    if _has_different_speakers(levels):
        is_crosstalk = _find_crosstalk_windows(levels)
    elif choice is None:
        return []
    else:
        is_crosstalk = np.zeros(levels.shape, bool)
    channel_numbers = [choice] if isinstance(choice, int) else range(1, channel_count + 1)
    return [Channel(number, is_crosstalk[number - 1]) for number in channel_numbers]


def stream_channel(sample: Any, channel: Channel | None) -> Iterator[np.ndarray]:
    """Yield 16 kHz mono blocks of `channel`, or of the mix if it is None, from a `sample` of any length."""
    with _open_sample(sample) as soundtrack:
        blocks = soundtrack.blocks if channel is None else _isolate_channel(soundtrack, channel)
        yield from iterate_mono_blocks(blocks, soundtrack.rate)


def _isolate_channel(soundtrack: Soundtrack, channel: Channel) -> Iterator[np.ndarray]:
    """Yield (samples, 1) blocks of `channel`, with its crosstalk windows muted."""
    window_size = _get_window_size(soundtrack)
    # The appended gain is for the incomplete last window.
    gains = np.append(~channel.is_crosstalk, True).astype(np.float32)
    start = 0
    for block in soundtrack.blocks:
        window_indices = np.arange(start, start + len(block)) // window_size
        yield block[:, [channel.number - 1]] * gains.take(window_indices, mode="clip")[:, None]
        start += len(block)


@contextmanager
def _open_sample(sample: Any) -> Iterator[Soundtrack]:
    if isinstance(sample, str) and get_file_kind(sample) in SPEECH.file_kinds:
        with open_soundtrack(sample) as soundtrack:
            yield soundtrack
        return
    # `decode_sample` raises the appropriate error for a sample that is not audio.
    waveform, rate = get_waveform_and_rate(sample) or (decode_sample(sample, SPEECH), SAMPLE_RATE)
    yield create_soundtrack(np.asarray(waveform), rate)


def _get_window_size(soundtrack: Soundtrack) -> int:
    return max(1, round(soundtrack.rate / WINDOWS_PER_SECOND))


def _measure_levels(soundtrack: Soundtrack) -> np.ndarray:
    """Return (channels, windows) energies, relative to each channel's maximum."""
    window_size = _get_window_size(soundtrack)
    channel_count = soundtrack.channel_count
    remainder = np.zeros((0, channel_count), np.float32)
    energies = [np.zeros((0, channel_count))]
    for block in soundtrack.blocks:
        samples = np.concatenate([remainder, block])
        complete, remainder = np.split(samples, [len(samples) // window_size * window_size])
        windows = np.ascontiguousarray(complete.T).reshape(channel_count, -1, window_size)
        energies.append(windows.var(axis=2).T)
    levels = np.nan_to_num(np.concatenate(energies).T, posinf=0)
    return levels / (levels.max(axis=1, keepdims=True, initial=0) + 1e-30)


def _find_active_windows(levels: np.ndarray) -> np.ndarray:
    """Return a mask of the windows whose level is well above their channel's noise floor."""
    noise_floors = np.quantile(levels, 0.1, axis=1, keepdims=True)
    return (levels > 0.003) & (levels > DOMINANCE_RATIO * noise_floors)


def _find_crosstalk_windows(levels: np.ndarray) -> np.ndarray:
    peaks = ndimage.maximum_filter1d(levels, CROSSTALK_WINDOWS, axis=1)
    is_active_channel = _find_active_windows(levels).any(axis=1)
    return CROSSTALK_RATIO * peaks < peaks[is_active_channel].max(axis=0)


def _has_different_speakers(levels: np.ndarray) -> bool:
    """Return whether there are two channels of which each dominates the other for `MIN_DOMINANCE_SECONDS`."""
    if not levels.size:
        return False
    is_active = _find_active_windows(levels)

    def is_dominant(first: int, second: int) -> bool:
        window_count = np.count_nonzero(is_active[first] & (levels[first] > DOMINANCE_RATIO * levels[second]))
        return bool(window_count >= MIN_DOMINANCE_SECONDS * WINDOWS_PER_SECOND)

    channel_pairs = combinations(range(len(levels)), 2)
    return any(is_dominant(first, second) and is_dominant(second, first) for first, second in channel_pairs)
