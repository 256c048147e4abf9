"""Run SEEN's temporal path on the event-driven CPU kernels."""

from collections.abc import Sequence
from math import isqrt

import numpy as np
import torch
from torch.nn import functional

from emospike.kernels.cpu import seen
from emospike.kernels.cpu.blocks import LANES, create_aligned_zeros
from emospike.snn.modules.scan import LIF
from emospike.snn.seen.layers import compute_layer_sizes
from emospike.utils.threads import map_threads


class EventDrivenPath:
    def __call__(
        self,
        events: torch.Tensor,
        kernels: torch.Tensor,
        weights: Sequence[torch.Tensor],
        tap_tables: Sequence[torch.Tensor],
    ) -> torch.Tensor:
        """Return the last layer's (steps, batch, positions, channels) spikes.

        `events` is (batch, steps, size, size), and `kernels` is each clip's stem: (batch, outputs, taps). `weights`
        and `tap_tables` are those of conv2 and conv3.
        """
        batch_size, step_count, size, _ = events.shape
        kernel_size = isqrt(kernels.shape[2])
        stem_size, _, _ = compute_layer_sizes(size)
        padded_events = functional.pad(events, [kernel_size // 2] * 4).contiguous().numpy()
        stem_weights = _to_aligned_array(kernels.mT.unflatten(1, (kernel_size, kernel_size)))
        packed_weights = [_pack_weight(weight) for weight in weights]
        decay = padded_events.dtype.type(LIF.decay)
        threshold = padded_events.dtype.type(LIF.threshold)

        def run_clip(clip_index: int) -> np.ndarray:
            # Spikes are (steps, positions + 1, words), with a bit for each channel. The last position is the padding.
            spikes = np.zeros((step_count, stem_size**2 + 1, 1), np.uint64)
            seen.run_stem(padded_events[clip_index], stem_weights[clip_index], decay, threshold, spikes)
            for weight, taps in zip(packed_weights, tap_tables, strict=True):
                output_spikes = np.zeros((step_count, len(taps) + 1, len(weight)), np.uint64)
                currents = create_aligned_zeros((len(taps), step_count, LANES), weight.dtype.type)
                seen.run_layer(spikes, taps.numpy(), weight, decay, threshold, currents, output_spikes)
                spikes = output_spikes
            return spikes[:, :-1]

        spike_words = np.stack(list(map_threads(run_clip, range(batch_size))), axis=1)
        spike_bits = np.unpackbits(spike_words.view(np.uint8), axis=-1, bitorder="little")
        return torch.from_numpy(spike_bits).to(events.dtype)


def _pack_weight(weight: torch.Tensor) -> np.ndarray:
    """Rearrange a convolution's `weight` as (output blocks, taps × input channels, LANES)."""
    rows = _to_aligned_array(weight.permute(0, 2, 3, 1).reshape(-1, LANES, weight[0].numel()))
    packed = weight.new_empty(len(rows), rows.shape[2], LANES).numpy()
    seen.interleave_weights(rows, packed)
    return packed


def _to_aligned_array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()  # torch aligns its allocations to cache lines
