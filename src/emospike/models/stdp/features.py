"""Compute the readout's features from encoded samples: input rates, spike counts and pooling, all on one device."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from emospike.kernels.spec import Presentation
from emospike.models import batches
from emospike.models.batches import Batch, send_array, split_by_padded_size, upload_batch
from emospike.models.stdp import k_means
from emospike.models.stdp.coding import MAX_TIME_POSITIONS, Coding
from emospike.models.stdp.pooling import pool_counts
from emospike.models.warping import warp_clips
from emospike.snn.conductance import LateralInhibition
from emospike.snn.fusion.compiled import get_network_device
from emospike.snn.fusion.network import FusedNetwork
from emospike.snn.fusion.presentation import get_input_layers, get_output_layers
from emospike.snn.wiring import get_wiring
from emospike.utils.threads import map_threads

# The most inputs and neurons in one batch, summed over its presentations.
MAX_GPU_BATCH_ELEMENTS = 2**27
MAX_CPU_BATCH_ELEMENTS = 2**18


class Activity(NamedTuple):
    """Totals for one view of a sample. `spikes` and `neuron_steps` cover only the layers that the readout uses."""

    spikes: float
    neuron_steps: float
    synaptic_operations: float


def map_batches(
    coding: Coding,
    device: torch.device | str,
    encoded: list[np.ndarray],
    process_span: Callable[[slice], torch.Tensor],
    sequential: bool = False,
) -> torch.Tensor:
    """Call `process_span` on slices of `encoded`, and concatenate the results.

    A GPU gets long slices, and a CPU gets short ones on several threads. With `sequential`, each slice is one sample,
    and they are processed in order on the calling thread.
    """
    for array in encoded:
        coding.check_shape(array)
    sizes = _count_elements(coding, encoded)
    if sequential or batches.is_gpu(device):
        spans = split_by_padded_size(sizes, 0 if sequential else MAX_GPU_BATCH_ELEMENTS)
        return torch.cat([process_span(span) for span in spans])
    # The rounding of a matrix product depends on the batch size, so samples share a batch only if there is none.
    has_matrix_products = coding.settings.coding != "intensity" or coding.settings.regions
    spans = split_by_padded_size(sizes, 0 if has_matrix_products else MAX_CPU_BATCH_ELEMENTS)
    return torch.cat(list(map_threads(process_span, spans)))


def _count_elements(coding: Coding, encoded: list[np.ndarray]) -> list[int]:
    """Return, for each sample, how many inputs and neurons are simulated at once."""
    geometry = coding.geometry
    view_count = 2 if coding.settings.mirror else 1
    presentation_size = math.prod(geometry.input_shape) + geometry.positions * geometry.features
    grid_shapes = [coding.get_grid_shape(array.shape[1]) for array in encoded]
    return [view_count * presentation_size * rows * min(columns, MAX_TIME_POSITIONS) for rows, columns in grid_shapes]


@dataclass(frozen=True)
class FeatureExtractor:
    """Applies `coding` and `network` to encoded samples. `seed` determines the input spikes."""

    network: FusedNetwork
    coding: Coding
    seed: int

    def __call__(self, encoded: list[np.ndarray], warps: np.ndarray | None = None) -> torch.Tensor:
        """Return the (samples, features) pooled spike counts of `encoded`, after applying each one's row of `warps`."""
        device = get_network_device(self.network)

        def extract_span(span: slice) -> torch.Tensor:
            batch = upload_batch(encoded[span], device)
            if warps is not None:
                batch = warp_clips(batch, warps[span])
            return self._extract_batch(batch)

        # Monitors must record each sample as a separate run, in order.
        return map_batches(self.coding, device, encoded, extract_span, sequential=bool(self.network.monitors))

    @cached_property
    def presentation(self) -> Presentation:
        """The presentation settings that apply after learning."""
        return self.coding.settings.get_test_presentation()

    def rates(self, encoded: np.ndarray) -> Iterator[torch.Tensor]:
        """Return the input rates in Hz of one `encoded` sample, as one or more (presentations, inputs) tensors."""
        self.coding.check_shape(encoded)
        batch = upload_batch([encoded], get_network_device(self.network))
        return (rates for _, rates in self.coding.rates(batch))

    def measure_activity(self, encoded: np.ndarray) -> Activity:
        """Return the network's activity for one `encoded` sample, without its mirror image."""
        network = self.network
        output_layers = get_output_layers(network, self.coding.settings.layers)
        neuron_count = sum(network.layers[name].n for name in output_layers)
        step_count = self.presentation.count_steps(network.dt)
        spikes = 0.0
        neuron_steps = 0.0
        operations = 0.0
        for rates in self.rates(encoded):
            counts = self._count_spikes_by_layer(rates)
            spikes += sum(float(counts[name].sum()) for name in output_layers)
            neuron_steps += len(rates) * neuron_count * step_count
            for (source, _), connection in network.connections.items():
                operations += _count_synaptic_operations(connection, counts[source])
        return Activity(spikes, neuron_steps, operations)

    def _count_spikes_by_layer(self, rates: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return each layer's (1, neurons) counts, summed over `rates`. The input layer's are expected values."""
        network, presentation = self.network, self.presentation
        (input_layer,) = get_input_layers(network)
        layer_names = [name for name in network.layers if name != input_layer]
        totals = network.count_spikes(rates, presentation, self.seed, layer_names).flatten(1).sum(dim=0, keepdim=True)
        layer_sizes = [network.layers[name].n for name in layer_names]
        counts = dict(zip(layer_names, totals.split(layer_sizes, dim=1), strict=True))
        probabilities = (rates * presentation.compute_gain(network.dt, 0)).clamp(max=1)
        counts[input_layer] = probabilities.sum(dim=0, keepdim=True) * presentation.count_steps(network.dt)
        return counts

    def _extract_batch(self, batch: Batch) -> torch.Tensor:
        settings = self.coding.settings
        if settings.mirror:
            batch = Batch(torch.cat([batch.columns, _mirror_columns(batch)]), batch.widths * 2)
        if settings.coding == "contrast":
            column_counts = [self.coding.get_grid_shape(width)[1] for width in batch.widths]
            pooled = pool_counts(self._iterate_patch_maps(batch), column_counts, settings.regions, settings.spread)
        else:
            counts = self._compute_layer_map(batch)
            column_counts = [counts.shape[2]] * len(counts)
            pooled = pool_counts([(slice(None), counts)], column_counts, settings.regions, settings.spread)
        if not settings.mirror:
            return pooled
        original, mirrored = pooled.chunk(2)
        return (original + mirrored).mul_(0.5)

    def _iterate_patch_maps(self, batch: Batch) -> Iterator[tuple[slice, torch.Tensor]]:
        """Yield slices of the grid's columns, each with its presentations' (samples, rows, columns, neurons) counts."""
        row_count, _ = self.coding.get_grid_shape(batch.widths[0])
        for span, rates in self.coding.rates(batch):
            counts = self._compute_responses(rates)
            yield span, counts.reshape(len(batch.widths), row_count, span.stop - span.start, -1)

    def _compute_layer_map(self, batch: Batch) -> torch.Tensor:
        """Return the (samples, rows, columns, neurons) counts for one presentation of each sample.

        The grid is the geometry's if the counted layer has a row of neurons for each patch, and 1 × 1 otherwise.
        """
        ((_, rates),) = self.coding.rates(batch)
        counts = self._compute_responses(rates)
        geometry = self.coding.geometry
        grid_shape = geometry.grid if counts.shape[1:-1] == (geometry.positions,) else (1, 1)
        return counts.reshape(len(batch.widths), *grid_shape, -1)

    def _compute_responses(self, rates: torch.Tensor) -> torch.Tensor:
        """Return the spike counts for (presentations, inputs) `rates`, or what a control uses instead."""
        settings = self.coding.settings
        if settings.k_means:
            return k_means.compute_activations(self.coding, rates)
        if settings.bypass:
            return rates[:, send_array(self.coding.geometry.receptive_fields, rates.device)]
        return self.network.count_spikes(rates, self.presentation, self.seed, settings.layers)


def _count_synaptic_operations(connection: torch.nn.Module, source_counts: torch.Tensor) -> float:
    wiring = get_wiring(connection)
    if wiring:
        return float(wiring.arrange_source(source_counts).sum()) * wiring.features
    if isinstance(connection, LateralInhibition) and connection.get_strength() != 0:
        return float(source_counts.sum()) * connection.target.shape[-1]
    return 0.0


def _mirror_columns(batch: Batch) -> torch.Tensor:
    """Return `batch.columns` with each sample reversed within its unpadded width."""
    max_width = batch.columns.shape[1]
    if min(batch.widths) == max_width:
        return batch.columns.flip(1)
    indices = np.maximum(np.array(batch.widths)[:, None] - 1 - np.arange(max_width), 0)
    return batch.columns.take_along_dim(send_array(indices, batch.columns.device)[..., None], dim=1)
