"""Split an audio stream into utterances at its pauses, buffering only a few seconds of it."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from emospike.io.audio import SAMPLE_RATE
from emospike.preprocessing.voice_activity import (
    CONTEXT_RADIUS_FRAMES,
    HOP_LENGTH,
    MAX_LEAD_FRAMES,
    compute_energy_floor,
    detect_voicing,
    find_runs,
)
from emospike.utils.threads import split_range

# A frame is 16 ms. A pause of this length ends an utterance.
PAUSE_FRAMES = 44
MAX_UTTERANCE_FRAMES = 625
# The most and least new audio between two analyses of the buffer.
MAX_STEP_FRAMES = 500
MIN_STEP_FRAMES = 3
# How far syllables are extended into the sound that adjoins them.
DILATION_FRAMES = 15
# Added to both ends of an utterance's reported interval.
MARGIN_FRAMES = 3
MAX_BREATH_FRAMES = 20


class Utterance(NamedTuple):
    """Speech from `start` to `end`, in seconds from the start of the stream. `wave` also includes margins."""

    start: float
    end: float
    wave: np.ndarray


class _Segment(NamedTuple):
    """The indices of the first and last frame in the buffer, and whether speech continues without a pause."""

    first: int
    last: int
    is_continued: bool


def split_utterances(blocks: Iterable[np.ndarray]) -> Iterator[Utterance]:
    """Yield each utterance in mono 16 kHz `blocks` of any size, as soon as the pause after it has been read."""
    splitter = _UtteranceSplitter()
    for block in blocks:
        for span in split_range(len(block), MAX_STEP_FRAMES * HOP_LENGTH):
            yield from splitter.feed(block[span])
    yield from splitter.flush()


class _UtteranceSplitter:
    def __init__(self) -> None:
        self._buffer: np.ndarray = np.zeros(0, np.float32)
        self._analysed_sample_count = 0
        # In frames from the start of the stream: the start of the buffer, and the end of the previous segment.
        self._buffer_start = 0
        self._previous_end = 0
        # The peak amplitude of the previous utterance.
        self._previous_peak = 0.0

    def feed(self, samples: np.ndarray) -> Iterator[Utterance]:
        """Append `samples` to the buffer, and yield the utterances that they complete."""
        self._buffer = np.concatenate([self._buffer, samples])
        if len(self._buffer) - self._analysed_sample_count >= MIN_STEP_FRAMES * HOP_LENGTH:
            yield from self._split_buffer(is_final=False)

    def flush(self) -> Iterator[Utterance]:
        """Yield the utterances that remain at the end of the stream."""
        if len(self._buffer):
            yield from self._split_buffer(is_final=True)

    def _split_buffer(self, is_final: bool) -> Iterator[Utterance]:
        energy, is_speech, *_ = detect_voicing(self._buffer)
        is_audible = energy > compute_energy_floor(energy, is_speech)
        is_speech = ndimage.binary_dilation(is_speech, iterations=DILATION_FRAMES, mask=is_audible)
        is_speech[: max(self._previous_end - self._buffer_start, 0)] = False

        frame_count = len(is_speech)
        first_kept_frame = max(frame_count - 2 * CONTEXT_RADIUS_FRAMES, 0)
        for segment in _find_segments(is_speech, energy):
            is_complete = is_final or segment.is_continued or segment.last + PAUSE_FRAMES < frame_count
            if not is_complete:
                first_kept_frame = min(first_kept_frame, max(segment.first - CONTEXT_RADIUS_FRAMES, 0))
                break
            utterance = self._consume_segment(segment)
            if utterance is not None:
                yield utterance

        self._buffer = self._buffer[first_kept_frame * HOP_LENGTH :]
        self._buffer_start += first_kept_frame
        self._analysed_sample_count = len(self._buffer)

    def _consume_segment(self, segment: _Segment) -> Utterance | None:
        """Advance past `segment`, and return it as an utterance unless it is a breath."""
        pause_frames = 0 if segment.is_continued else PAUSE_FRAMES
        margin_frames = 0 if segment.is_continued else MARGIN_FRAMES
        wave_start = max(segment.first - MAX_LEAD_FRAMES, self._previous_end - self._buffer_start, 0)
        wave_stop = segment.last + pause_frames
        wave = self._buffer[wave_start * HOP_LENGTH : wave_stop * HOP_LENGTH].copy()
        self._previous_end = self._buffer_start + segment.last + margin_frames
        if not _is_utterance(wave, self._previous_peak):
            return None

        self._previous_peak = np.abs(wave).max()
        start_sample = (self._buffer_start + max(segment.first - MARGIN_FRAMES, wave_start)) * HOP_LENGTH
        wave_end_sample = (self._buffer_start + wave_start) * HOP_LENGTH + len(wave)
        end_sample = min(self._previous_end * HOP_LENGTH, wave_end_sample)
        return Utterance(round(start_sample / SAMPLE_RATE, 3), round(end_sample / SAMPLE_RATE, 3), wave)


def _is_utterance(wave: np.ndarray, previous_peak: float) -> bool:
    """Reject breaths. They are detected as whispers, but are short or far quieter than `previous_peak`."""
    voicing = detect_voicing(wave)
    frames = np.flatnonzero(voicing.is_speech)
    if not len(frames):
        return False
    is_quiet = np.abs(wave).max() < 0.25 * previous_peak
    min_frames = 3 * MAX_BREATH_FRAMES if is_quiet else MAX_BREATH_FRAMES
    return frames[-1] - frames[0] >= min_frames or voicing.is_pitched(frames)


def _find_segments(is_speech: np.ndarray, energy: np.ndarray) -> Iterator[_Segment]:
    """Yield the runs of speech between pauses. A run over `MAX_UTTERANCE_FRAMES` is split where `energy` is lowest."""
    for run in find_runs(is_speech, PAUSE_FRAMES):
        first = int(run[0])
        last = int(run[-1])
        while last - first > MAX_UTTERANCE_FRAMES:
            search_start = first + MAX_UTTERANCE_FRAMES // 3
            search_energy = energy[search_start : search_start + MAX_UTTERANCE_FRAMES // 2]
            window_sums = np.convolve(search_energy, np.ones(9), "valid")
            split = search_start + int(window_sums.argmin()) + 4  # the centre of the 9-frame window
            yield _Segment(first, split, is_continued=True)
            first = split
        yield _Segment(first, last, is_continued=False)
