"""The three networks of MTCNN (Zhang et al. 2016) in NumPy, for greyscale images.

`mtcnn.safetensors` was converted from `assets/weights/{pnet,rnet,onet}.lz4` of the MIT-licensed `mtcnn` package 1.0.0,
whose own code needs TensorFlow. `mtcnn.LICENSE` has its notice. Each source file is an LZ4-compressed joblib pickle of
a list of float32 arrays. They are stored unchanged, and in list order their keys are `NETWORK.INDEX.weight`, `.bias`
and `.slope` (PReLU) for each hidden layer, then `NETWORK.HEAD.weight` and `.bias` for each of `Network.heads`.
"""

from functools import cache, reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from emospike.utils.threads import limit_blas_threads

WEIGHTS_PATH = Path(__file__).with_name("mtcnn.safetensors")


class Pooling(NamedTuple):
    """Max pooling with stride 2. With `ceil_mode`, a partial window at the edge also gives an output."""

    window: int
    ceil_mode: bool


class Network(NamedTuple):
    """One stage of MTCNN. `pooling` has an entry for each of the first hidden layers."""

    name: str
    input_size: int
    layer_count: int
    pooling: tuple[Pooling, ...]
    heads: tuple[str, ...] = ("box", "face")

    def __call__(self, images: np.ndarray) -> list[np.ndarray]:
        """Return the outputs for (batch, height, width) `images` on 0..1.

        They are the log odds of a face; the offsets of its box's left, top, right and bottom; and, from
        `OUTPUT_NETWORK`, the x and then the y of five landmarks. Lengths are fractions of `input_size`.

        `PROPOSAL_NETWORK` accepts images of any size, and returns outputs for a window at every second pixel.
        """
        layers, heads = _load_weights(self)
        x = (2 * images.astype(np.float32) - 1)[..., None]
        with limit_blas_threads():  # more threads make these small products many times slower
            for index, (weight, bias, slope) in enumerate(layers):
                x = _convolve(x, weight) if weight.ndim == 4 else _flatten(x) @ weight
                x += bias
                x += np.minimum(x, 0) * (slope - 1)  # PReLU
                if index < len(self.pooling):
                    x = _max_pool(x, self.pooling[index])
            *regressions, logits = (x @ weight + bias for weight, bias in heads)
        return [logits[..., 1] - logits[..., 0], *regressions]


PROPOSAL_NETWORK = Network("pnet", input_size=12, layer_count=3, pooling=(Pooling(2, ceil_mode=True),))
REFINEMENT_NETWORK = Network(
    "rnet", input_size=24, layer_count=4, pooling=(Pooling(3, ceil_mode=True), Pooling(3, ceil_mode=False))
)
OUTPUT_NETWORK = Network(
    "onet",
    input_size=48,
    layer_count=5,
    pooling=(Pooling(3, ceil_mode=True), Pooling(3, ceil_mode=False), Pooling(2, ceil_mode=True)),
    heads=("box", "landmarks", "face"),
)


@cache
def _load_weights(network: Network) -> tuple[list[list[np.ndarray]], list[list[np.ndarray]]]:
    """Return each hidden layer's weight, bias and slope, and each head's weight and bias."""
    from safetensors import safe_open

    with safe_open(WEIGHTS_PATH, "numpy") as file:
        layers = [
            [file.get_tensor(f"{network.name}.{index}.{parameter}") for parameter in ("weight", "bias", "slope")]
            for index in range(network.layer_count)
        ]
        heads = [
            [file.get_tensor(f"{network.name}.{head}.{parameter}").squeeze() for parameter in ("weight", "bias")]
            for head in network.heads
        ]
    # A greyscale image has three equal colour channels, so the first layer's weights are summed over them.
    layers[0][0] = layers[0][0].sum(axis=2, keepdims=True)
    return layers, heads


def _flatten(x: np.ndarray) -> np.ndarray:
    """Flatten (batch, height, width, channels) with width first, as the dense layers' weights expect."""
    return x.swapaxes(1, 2).reshape(len(x), -1)


def _convolve(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    windows = sliding_window_view(x, weight.shape[:2], axis=(1, 2))  # type: ignore[call-overload]
    kernels = weight.reshape(-1, weight.shape[-1])
    # Both branches build the same matrix. Each is the layout that copies longer contiguous runs of memory.
    if x.shape[-1] == 1:
        patches = windows.transpose(3, 4, 5, 0, 1, 2).reshape(len(kernels), -1).T
    else:
        patches = windows.transpose(0, 1, 2, 4, 5, 3).reshape(-1, len(kernels))
    return (patches @ kernels).reshape(*windows.shape[:3], -1)


def _max_pool(x: np.ndarray, pooling: Pooling) -> np.ndarray:
    # Each iteration pools axis 1, and then swaps the two spatial axes.
    for _ in range(2):
        if pooling.ceil_mode and (x.shape[1] - pooling.window) % 2:
            x = np.concatenate([x, x[:, -1:]], axis=1)
        length = x.shape[1] - pooling.window + 1
        shifted = (x[:, offset : offset + length : 2] for offset in range(pooling.window))
        x = reduce(np.maximum, shifted).swapaxes(1, 2)
    return x
