"""The ONNX form of `io.audio.iterate_power_spectra` and `preprocessing.frame_alignment`."""

import numpy as np

from emospike.exporters.onnx_graph import DOUBLE, Tensor
from emospike.io.audio import WINDOW
from emospike.preprocessing.frame_alignment import SMOOTHING_LENGTH


def compute_power_spectra(wave: Tensor, hop: int) -> Tensor:
    """Return the (frames, bins) power spectrogram of the peak-normalised `wave`."""
    centred = wave - wave.mean()
    padded = (centred / centred.apply("Abs").max().maximum(1e-30)).pad(WINDOW // 2, WINDOW // 2)
    starts = (wave.get_length() // hop + 1).arange() * hop
    frames = padded.take(starts.unsqueeze(1) + np.arange(WINDOW)) * np.hanning(WINDOW)
    return frames.unsqueeze(2).apply("DFT", axis=1, onesided=1).square().sum(axis=2)


def align_to_peak(wave: Tensor, hop: int) -> Tensor:
    """Remove under `hop` leading samples of `wave`, so that its energy peaks at a multiple of `hop`."""
    energy = (wave.slice(1) - wave.slice(0, -1)).cast(DOUBLE).square()
    for _ in range(2):
        cumulative = energy.cumsum()
        energy = cumulative.slice(SMOOTHING_LENGTH) - cumulative.slice(0, -SMOOTHING_LENGTH)
    # A short waveform leaves no element, and `ArgMax` needs one.
    energy = energy.apply("Pad", [0, 1])
    peak_index = energy.argmax() + (SMOOTHING_LENGTH + 1)
    is_long = wave.get_length() > 2 * SMOOTHING_LENGTH + hop
    return wave.slice(is_long.select(peak_index % hop, 0))
