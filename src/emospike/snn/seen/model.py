"""SEEN's fast path, which gives the same results as the BindsNET network with less work.

- The scales, ω and `merge` (and `mix`, on the spatial path) fold into one kernel for each clip.
- conv2 is computed only where conv3 reads it.
- Each LIF layer runs all its steps at once.
- The temporal path is event-driven on a CPU, and runs on tensor cores on a GPU.
"""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from emospike.errors import EmospikeError
from emospike.snn.modules import gpu_verification
from emospike.snn.modules.cuda_graphs import run_concurrently
from emospike.snn.modules.scan import compute_spikes, lif_scan
from emospike.snn.seen.design import SeenDesign
from emospike.snn.seen.event_driven import EventDrivenPath
from emospike.snn.seen.layers import (
    CONV3_CHANNELS,
    HIDDEN_WIDTH,
    STEM_CHANNELS,
    Attention,
    EvenWeights,
    Trunk,
    compute_layer_sizes,
    create_tap_tables,
    gather_patches,
)


class SeenModel(nn.Module):
    """SEEN's weights, for windows that have `frame_count` intensity frames of `size` × `size` pixels."""

    taps2: torch.Tensor
    taps3: torch.Tensor

    def __init__(
        self, class_count: int = 7, design: SeenDesign | None = None, frame_count: int = 2, size: int = 90
    ) -> None:
        super().__init__()
        design = design or SeenDesign()
        scale_count = len(design.scales)
        self.design = design
        self.size = size
        self.kernel_size = max(design.scales)
        self.mix = nn.Conv2d(3 * frame_count, 3, 1)
        self.trunk = Trunk(design.scales, bias=True)
        self.attention = Attention(scale_count) if design.attention else EvenWeights()
        # The temporal path's separate weights, in the ablations that do not copy the spatial path's.
        self.own_trunk = None if design.weight_copy else Trunk(design.scales, bias=False)
        self.own_attention = Attention(scale_count) if design.attention and not design.attention_copy else None
        self.fc1, self.fc2 = self._create_readout_layers(class_count)
        for name, table in zip(("taps2", "taps3"), create_tap_tables(size), strict=True):
            self.register_buffer(name, torch.from_numpy(table), persistent=False)
        self.event_driven: EventDrivenPath | None = EventDrivenPath()

    def forward(self, frames: torch.Tensor, events: torch.Tensor) -> torch.Tensor:
        """Return (batch, classes) logits.

        `frames` is (batch, frames, size, size), `events` is (batch, steps, size, size), and both are standardised.
        """
        if frames.shape[2:] != events.shape[2:] or events.shape[2:] != (self.size, self.size):
            shapes = f"{tuple(frames.shape)} and {tuple(events.shape)}"
            raise EmospikeError(f"seen takes images of {self.size} × {self.size} pixels, but got shapes {shapes}")
        patches, kernels, omega = self._compute_attention(frames)
        temporal_needs_gradient = torch.is_grad_enabled() and bool(self.own_trunk or self.own_attention)

        def run_spatial() -> torch.Tensor:
            return self._run_spatial_path(patches, kernels, omega)

        def run_temporal() -> torch.Tensor:
            with torch.set_grad_enabled(temporal_needs_gradient):
                return self._run_temporal_path(events, omega.detach())

        spatial, temporal = run_concurrently([run_spatial, run_temporal], enabled=not temporal_needs_gradient)
        return self.classify_features(temporal + spatial)

    def classify_features(self, features: torch.Tensor) -> torch.Tensor:
        """Return the logits for the two paths' summed (steps, batch, positions, channels) `features`."""
        hidden_spikes = self._activate_sequence(self.fc1(features.mT.flatten(2)))
        return self.read_out(*lif_scan(self.fc2(hidden_spikes)))

    def read_out(self, spikes: torch.Tensor, potentials: torch.Tensor) -> torch.Tensor:
        """Return the logits for the output layer's (steps, batch, classes) `spikes` and `potentials`."""
        values = spikes if self.design.readout.endswith("spike") else potentials
        return values[-1] if self.design.readout.startswith("last") else values.mean(dim=0)

    def get_temporal_weight(self, name: str) -> torch.Tensor:
        """Return the temporal path's weight for the trunk's convolution `name`. A copied weight is detached."""
        if self.own_trunk:
            return self.own_trunk.get_parameter(f"{name}.weight")
        return self.trunk.get_parameter(f"{name}.weight").detach()

    def _create_readout_layers(self, class_count: int) -> tuple[Any, nn.Linear]:
        _, _, conv3_size = compute_layer_sizes(self.size)
        return nn.Linear(CONV3_CHANNELS * conv3_size**2, HIDDEN_WIDTH), nn.Linear(HIDDEN_WIDTH, class_count)

    def _activate_sequence(self, currents: torch.Tensor) -> torch.Tensor:
        """Return a layer's output for (steps, ...) `currents`."""
        return lif_scan(currents)[0]

    def _activate_step(self, currents: torch.Tensor) -> torch.Tensor:
        """Return a layer's output for one step from rest."""
        return compute_spikes(currents)

    def _compute_attention(self, frames: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the frames' patches, each scale's kernel with `mix` folded in and its bias as a last tap, and ω."""
        trunk: Any = self.trunk

        def compute_patches() -> tuple[torch.Tensor, torch.Tensor]:
            # A channel of ones carries the bias of `mix`, which must not be added to the zero padding.
            patches = self._extract_stem_patches(torch.cat([frames, torch.ones_like(frames[:, :1])], dim=1))
            return patches, patches.mean(dim=2)

        def compute_kernels() -> tuple[torch.Tensor, torch.Tensor]:
            mix_bias = self.mix.get_parameter("bias")[:, None]
            mix = torch.cat([self.mix.weight.reshape(3, -1, 3).sum(dim=2), mix_bias], dim=1)
            kernels = (mix.T @ self._stack_kernels([scale.weight for scale in trunk.scales])).flatten(2)
            return kernels, torch.stack([scale.bias for scale in trunk.scales])

        (kernels, biases), (patches, patch_means) = run_concurrently(
            [compute_kernels, compute_patches], enabled=not torch.is_grad_enabled()
        )
        omega = self.attention(torch.einsum("bd,sod->bso", patch_means, kernels) + biases)
        return patches, torch.cat([kernels, biases[..., None]], dim=2), omega

    def _run_spatial_path(self, patches: torch.Tensor, kernels: torch.Tensor, omega: torch.Tensor) -> torch.Tensor:
        """Return (batch, positions, channels) spikes, given the results of `_compute_attention`."""
        trunk: Any = self.trunk
        folded = _fold_kernels(omega, trunk.merge.weight, kernels)
        x = torch.baddbmm(folded[:, None, :, -1] + trunk.merge.bias, patches.mT, folded[..., :-1].mT)
        x = self._convolve(x, 0, trunk.conv2.weight, trunk.conv2.bias)
        x = self._convolve(x, 1, trunk.conv3.weight, trunk.conv3.bias)
        return self._activate_step(x)

    def _run_temporal_path(self, events: torch.Tensor, omega: torch.Tensor) -> torch.Tensor:
        """Return the temporal path's (steps, batch, positions, channels) spikes."""
        merge, conv2, conv3 = map(self.get_temporal_weight, ("merge", "conv2", "conv3"))
        scale_weights = [self.get_temporal_weight(f"scales.{index}") for index in range(len(self.design.scales))]
        kernels = self._stack_kernels(scale_weights).sum(dim=2)  # the 3 input channels are equal
        if self.event_driven and not torch.is_grad_enabled() and not self.own_attention:
            if gpu_verification.uses_triton(events) and events.dtype == conv2.dtype == torch.float32:
                from emospike.snn.seen.gpu_path import try_temporal_path

                spikes = try_temporal_path(events, _fold_kernels(omega, merge, kernels), (conv2, conv3))
                if spikes is not None:
                    return spikes
            elif events.is_cpu:
                tap_tables = self.taps2, self.taps3
                return self.event_driven(events, _fold_kernels(omega, merge, kernels), (conv2, conv3), tap_tables)
        images = events.transpose(0, 1).flatten(0, 1)[:, None]
        patches = self._extract_stem_patches(images).unflatten(0, (-1, len(events)))
        if self.own_attention:
            means = torch.einsum("tbd,sod->tbso", patches.mean(dim=3), kernels)
            omega = torch.stack([self.own_attention(step_means) for step_means in means])
        spikes = self._activate_sequence(patches.mT @ _fold_kernels(omega, merge, kernels).mT)
        spikes = self._activate_sequence(self._convolve(spikes, 0, conv2))
        return self._activate_sequence(self._convolve(spikes, 1, conv3))

    def _convolve(
        self, x: torch.Tensor, layer_index: int, weight: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Map (..., positions, channels) to (..., positions, outputs). `layer_index` is 0 for conv2, 1 for conv3."""
        matrix = weight.permute(0, 2, 3, 1).reshape(len(weight), -1)
        if gpu_verification.uses_triton(x):
            from emospike.snn.seen.gpu_path import try_gather_patches

            patches = try_gather_patches(x, self.size, layer_index)
            if patches is not None:
                return functional.linear(patches, matrix, bias)
        patches = gather_patches(x, (self.taps2, self.taps3)[layer_index])
        # As a 1 × 1 convolution, which on some CPUs is twice as fast as the same matrix product.
        image = patches.view(1, -1, *patches.shape[-2:]).permute(0, 3, 1, 2)
        result = functional.conv2d(image, matrix.view(*matrix.shape, 1, 1), bias)
        return result.permute(0, 2, 3, 1).reshape(*patches.shape[:-1], -1)

    def _extract_stem_patches(self, images: torch.Tensor) -> torch.Tensor:
        """Map (batch, channels, size, size) `images` to (batch, channels × taps, positions), at a stride of 2."""
        padded = functional.pad(images, [self.kernel_size // 2] * 4)
        windows = padded.unfold(2, self.kernel_size, 2).unfold(3, self.kernel_size, 2)
        return windows.permute(0, 1, 4, 5, 2, 3).flatten(1, 3).flatten(2)

    def _stack_kernels(self, weights: list[torch.Tensor]) -> torch.Tensor:
        """Return the scales' `weights`, padded to the largest, as (scales, outputs, 3, taps)."""
        padded = []
        for weight in weights:
            margin = (self.kernel_size - weight.shape[-1]) // 2
            padded.append(functional.pad(weight, [margin] * 4) if margin else weight)
        return torch.stack(padded).flatten(3)


def _fold_kernels(omega: torch.Tensor, merge: torch.Tensor, kernels: torch.Tensor) -> torch.Tensor:
    """Return each clip's (outputs, taps) kernel: the scales' `kernels`, weighted by `omega` and mixed by `merge`."""
    merged_kernels = merge.reshape(STEM_CHANNELS, -1, STEM_CHANNELS).transpose(0, 1) @ kernels
    return torch.tensordot(omega, merged_kernels, 1)
