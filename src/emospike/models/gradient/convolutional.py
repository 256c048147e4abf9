"""What `lif` and `cnn` share: the settings of a stack of convolutions, and the shape of its input."""

from typing import Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from emospike.data.modalities import Modality
from emospike.errors import EmospikeError
from emospike.models.gradient.settings import GradientSettings


class ConvSettings(GradientSettings):
    channels: tuple[PositiveInt, ...] = Field((32, 64, 128, 128, 256), min_length=1)
    """The filters of each convolutional block."""
    pooling: tuple[PositiveInt, ...] = (2, 2, 1, 2, 2)
    """The side of each block's pooling, where 1 is none. In pixels."""
    strides: tuple[PositiveInt, ...] | None = None
    """Each block's stride; `null` is 1 throughout. In pixels."""
    steps: PositiveInt = 2
    """How many views of a sample are shown in training."""
    test_steps: int = Field(10, ge=1, le=10)
    """How many shifted and mirrored views of an image are shown in a test."""
    mirror: bool = True
    """Whether views of an image may be mirrored."""
    window: PositiveInt = 64
    """The length of a view of speech. In frames of 10 ms."""
    dropout: float = Field(0.2, ge=0, lt=1)
    """The share of the last layer's inputs that are dropped in training."""
    mixup: NonNegativeFloat = 0.0
    """The concentration of the beta distribution by which pairs of training samples are blended; 0 blends none."""

    @model_validator(mode="after")
    def _check_block_counts(self) -> Self:
        lengths = len(self.channels), len(self.pooling), len(self.strides or self.channels)
        if len(set(lengths)) > 1:
            raise ValueError(
                "channels, pooling and strides need one entry each for every layer, but got "
                f"channels={self.channels}, pooling={self.pooling} and strides={self.strides}"
            )
        return self


def get_view_shape(
    model_name: str, encoding_shape: tuple[int, ...], settings: ConvSettings, modality: Modality
) -> tuple[int, int]:
    """Return the (height, width) of one view: a whole image, or `settings.window` frames of a spectrogram."""
    if len(encoding_shape) != 2:
        raise EmospikeError(f"{model_name} needs a 2-D encoding, but its encoders give {encoding_shape}")
    height, width = encoding_shape
    return height, settings.window if modality.along_time else width
