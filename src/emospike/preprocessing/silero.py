"""Silero VAD, a small network that was trained to tell speech from music and other sounds.

The weights are those of the MIT-licensed `silero-vad` package. Its own code needs torch or ONNX Runtime, which take
longer to load than a clip takes to label, so the network runs here in NumPy.
"""

from collections import deque
from collections.abc import Iterator
from functools import cache
from importlib.metadata import distribution

import numpy as np
import safetensors.numpy
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import expit

from emospike.utils.threads import split_range

# In samples at 16 kHz: a step, the preceding audio that its input includes, and the STFT's window and hop.
STEP_LENGTH = 512
CONTEXT_LENGTH = 64
WINDOW_LENGTH = 256
HOP_LENGTH = 128
CONVOLUTION_STRIDES = (1, 2, 2, 1)
STEPS_PER_BATCH = 8
STEPS_PER_SECOND = 31
# The waveform is scaled to this root mean square, so that the result does not depend on loudness.
TARGET_RMS = 0.3
# Speech has this many steps above this probability within a second. A stricter rule rejects synthesised speech.
MIN_STEPS = 5
MIN_PROBABILITY = 0.2
# The same for a fragment. It may lack an onset, so it is padded with this many samples of silence.
MIN_FRAGMENT_STEPS = 3
MIN_FRAGMENT_PROBABILITY = 0.4
FRAGMENT_PADDING = 4 * STEP_LENGTH


def contains_speech(wave: np.ndarray, is_fragment: bool = False) -> bool:
    """Return whether `wave` contains speech, stopping at the first second that does."""
    if not np.ptp(wave):
        return False
    scaled = (wave - wave.mean()) * np.float32(TARGET_RMS / wave.std(dtype=float))
    min_steps = MIN_STEPS
    min_probability = MIN_PROBABILITY
    if is_fragment:
        scaled = np.pad(scaled, FRAGMENT_PADDING)
        min_steps = MIN_FRAGMENT_STEPS
        min_probability = MIN_FRAGMENT_PROBABILITY
    recent: deque[bool] = deque(maxlen=STEPS_PER_SECOND)
    for probability in compute_speech_probabilities(scaled):
        recent.append(probability > min_probability)
        if sum(recent) >= min_steps:
            return True
    return False


def compute_speech_probabilities(wave: np.ndarray) -> Iterator[float]:
    """Yield the probability of speech in each `STEP_LENGTH` samples of `wave`, one batch at a time."""
    weights = _load_weights()
    padded = np.pad(wave.astype(np.float32, copy=False), (CONTEXT_LENGTH, -len(wave) % STEP_LENGTH))
    chunks = sliding_window_view(padded, CONTEXT_LENGTH + STEP_LENGTH)[::STEP_LENGTH]
    hidden = cell = np.zeros(128, np.float32)
    for span in split_range(len(chunks), STEPS_PER_BATCH):
        for inputs in _encode_chunks(chunks[span], weights):
            gates = (inputs + weights["lstm_cell.weight_hh"] @ hidden).reshape(4, -1)
            input_gate, forget_gate, _, output_gate = expit(gates)
            cell = forget_gate * cell + input_gate * np.tanh(gates[2])
            hidden = output_gate * np.tanh(cell)
            logit = weights["final_conv.weight"].ravel() @ np.maximum(hidden, 0) + weights["final_conv.bias"][0]
            yield float(expit(logit))


def _encode_chunks(chunks: np.ndarray, weights: dict[str, np.ndarray]) -> np.ndarray:
    """Return each chunk's input to the LSTM's gates, with both biases."""
    reflected = np.concatenate([chunks, chunks[:, -2 : -CONTEXT_LENGTH - 2 : -1]], axis=1)
    windows = sliding_window_view(reflected, WINDOW_LENGTH, axis=1)[:, ::HOP_LENGTH]
    # The first row of the stored transform, at 0 Hz, is the window function.
    values = np.abs(np.fft.rfft(windows * weights["stft_conv.weight"][0, 0]))
    for layer, stride in enumerate(CONVOLUTION_STRIDES, 1):
        padded = np.zeros((len(values), values.shape[1] + 2, values.shape[2]), np.float32)
        padded[:, 1:-1] = values
        patches = sliding_window_view(padded, 3, axis=1)[:, ::stride]
        kernels = weights[f"conv{layer}.weight"]
        products = patches.reshape(-1, kernels[0].size) @ kernels.reshape(len(kernels), -1).T
        values = np.maximum(products + weights[f"conv{layer}.bias"], 0).reshape(len(chunks), -1, len(kernels))
    biases = weights["lstm_cell.bias_ih"] + weights["lstm_cell.bias_hh"]
    return values[:, 0] @ weights["lstm_cell.weight_ih"].T + biases


@cache
def _load_weights() -> dict[str, np.ndarray]:
    path = distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k.safetensors")
    return safetensors.numpy.load_file(str(path))
