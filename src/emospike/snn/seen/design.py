"""The settings of SEEN's architecture."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from emospike.utils.settings import Settings


class SeenDesign(Settings):
    """The defaults are the paper's model; the other values are its ablations."""

    scales: tuple[PositiveInt, ...] = Field(default=(3, 5, 7), min_length=1)
    """The odd sides of the first convolutions' kernels. In pixels."""
    attention: bool = True
    """Whether the scales are weighted by attention, or evenly."""
    weight_copy: bool = True
    """Whether the temporal path uses the spatial path's convolutions, or learns its own."""
    attention_copy: bool = True
    """Whether it uses the spatial path's attention weights, or learns its own."""
    readout: Literal["mean-potential", "last-potential", "mean-spike", "last-spike"] = "mean-potential"
    """Whether scores are the output's potentials or spikes, averaged over the steps or at the last."""
    temporal: Literal["snn", "cnn", "lstm", "transformer", "cnn3d"] = "snn"
    """The spiking layers, or a conventional network of as many parameters in their place."""

    @model_validator(mode="after")
    def _check_readout(self) -> Self:
        if self.temporal != "snn" and self.readout.endswith("spike"):
            raise ValueError(f"temporal={self.temporal} has no spikes for readout={self.readout}")
        return self

    @field_validator("scales")
    @classmethod
    def _check_scales(cls, scales: tuple[int, ...]) -> tuple[int, ...]:
        if any(scale % 2 == 0 or scale > 31 for scale in scales):
            raise ValueError(f"scales must be odd, and at most 31, but got {scales}")
        return scales
