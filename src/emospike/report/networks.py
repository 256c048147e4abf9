"""Figures of a trained network: its kernels, and its spikes as a `Monitor` records them."""

import math
from typing import TYPE_CHECKING, Protocol

import numpy as np

from emospike.report.drawing import ReportFigure, create_figure

if TYPE_CHECKING:
    import torch
    from bindsnet.network import Network

    from emospike.data.modalities import Modality
    from emospike.utils.settings import Settings

MAX_KERNEL_COUNT = 64
MAX_NEURON_COUNT = 400
MAX_PRESENTATION_COUNT = 8
MAX_TICK_COUNT = 8


class SpikingModel(Protocol):
    """The parts of a fitted spiking model that these figures use."""

    modality_: "Modality"
    settings_: "Settings"
    network_: "Network"

    def kernels(self) -> np.ndarray:
        """Return the first layer's kernels, with shape (kernels, height, width)."""

    def spike_inputs(self, sample: str) -> dict[str, "torch.Tensor"]:
        """Return each input layer's input for `sample`, with shape (steps, batch, *layer shape)."""


def draw_kernel_figure(model_name: str, data_name: str, model: SpikingModel) -> ReportFigure:
    """Draw the first kernels of `model`, which was trained on `data_name`, each scaled to its largest weight."""
    kernels = model.kernels()[:MAX_KERNEL_COUNT]
    kernel_count, height, width = kernels.shape
    column_count = int(np.ceil(np.sqrt(kernel_count * height / width)))
    row_count = math.ceil(kernel_count / column_count)
    scaled = kernels / (np.abs(kernels).max(axis=(1, 2), keepdims=True) + 1e-12)
    if model.modality_.along_time:
        scaled = scaled[:, ::-1]  # Low frequencies go at the bottom.

    title = f"{kernel_count} first-layer kernels of {model_name}, {width} × {height} each"
    subtitle = f"Trained on {data_name}"
    figure = create_figure(4.4, 3.5)
    figure.set_layout_engine("compressed")
    axes = figure.subplots()
    mosaic = _tile_kernels(scaled, row_count, column_count)
    image = axes.imshow(mosaic, cmap="RdBu_r", vmin=-1, vmax=1, interpolation="none")
    columns = np.arange(0, column_count, math.ceil(column_count / MAX_TICK_COUNT))
    rows = np.arange(0, row_count, math.ceil(row_count / MAX_TICK_COUNT))
    axes.set_xticks(columns * (width + 1) + (width - 1) / 2, [f"+{column}" for column in columns])
    axes.set_yticks(rows * (height + 1) + (height - 1) / 2, [str(row * column_count) for row in rows])
    axes.set(ylabel="Kernel number")
    axes.spines[:].set_visible(False)
    figure.colorbar(image, label="Weight, as a share of the kernel's largest")
    return ReportFigure(f"kernels {model_name}", f"{title}. {subtitle}", figure)


def draw_raster_figure(model_name: str, data_name: str, model: SpikingModel, sample: str) -> ReportFigure:
    """Draw a spike raster of each layer of `model` for the file `sample`, which is from `data_name`."""
    spikes_by_layer = _record_spikes(model, sample)
    dt = getattr(model.settings_, "dt", None)
    title = f"Spikes (black) of {model_name} for one test sample"
    figure = create_figure(4.4, 0.6 + 1.1 * len(spikes_by_layer))
    layer_axes = figure.subplots(len(spikes_by_layer), sharex=True, squeeze=False)[:, 0]
    for axes, (layer_name, spikes) in zip(layer_axes, spikes_by_layer.items(), strict=True):
        step_count, neuron_count = spikes.shape
        # A random subset, since a constant stride can select the same position in every channel.
        neurons = np.sort(np.random.default_rng(0).permutation(neuron_count)[:MAX_NEURON_COUNT])
        raster = spikes[:, neurons].T
        extent = 0, step_count * (dt or 1), 0, neuron_count
        axes.imshow(raster, "Greys", aspect="auto", origin="lower", interpolation="none", vmin=0, vmax=1, extent=extent)
        axes.set(ylabel=f"Neuron of {layer_name}")
        axes.locator_params(axis="y", integer=True, nbins=3)
    layer_axes[-1].set_xlabel("Time, ms" if dt else "Step")
    layer_axes[-1].locator_params(axis="x", integer=True)
    figure.align_ylabels()
    caption = (
        f"{title} of {data_name}, from a Monitor: up to {MAX_NEURON_COUNT} neurons a layer, "
        f"and {MAX_PRESENTATION_COUNT} presentations in a row"
    )
    return ReportFigure(f"spikes {model_name}", caption, figure)


def _tile_kernels(kernels: np.ndarray, row_count: int, column_count: int) -> np.ndarray:
    """Arrange `kernels` row by row in one image. One-pixel gaps and unused tiles are NaN."""
    unused_count = row_count * column_count - len(kernels)
    tiles = np.pad(kernels, [(0, unused_count), (0, 1), (0, 1)], constant_values=np.nan)
    _, tile_height, tile_width = tiles.shape
    grid = tiles.reshape(row_count, column_count, tile_height, tile_width)
    return grid.swapaxes(1, 2).reshape(row_count * tile_height, column_count * tile_width)


def _record_spikes(model: SpikingModel, sample: str) -> dict[str, np.ndarray]:
    """Return each layer's (steps, neurons) spikes, with up to `MAX_PRESENTATION_COUNT` presentations concatenated."""
    import torch
    from bindsnet.network.monitors import Monitor

    network = model.network_
    inputs = model.spike_inputs(sample)
    step_count, batch_size = next(iter(inputs.values())).shape[:2]
    start = batch_size // 2
    inputs = {name: values[:, start : start + MAX_PRESENTATION_COUNT] for name, values in inputs.items()}
    # Floating-point inputs are currents, `output` is read as potentials, and the inhibitory `Ai` repeats its partners.
    excluded_layers = {"output", "Ai", *(name for name, values in inputs.items() if values.is_floating_point())}
    layer_names = [name for name in network.layers if name not in excluded_layers]
    for name in layer_names:
        network.add_monitor(Monitor(network.layers[name], ["s"], time=step_count), name)
    with torch.no_grad():
        network.run(inputs, (step_count + 0.5) * network.dt)

    spikes_by_layer = {}
    for name in layer_names:
        recording = network.monitors.pop(name).get("s")  # (steps, batch, *layer shape)
        spikes_by_layer[name] = recording.transpose(0, 1).flatten(0, 1).flatten(1).numpy(force=True) > 0
    return spikes_by_layer
