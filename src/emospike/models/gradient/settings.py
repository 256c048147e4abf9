"""The training settings that `seen`, `lif` and `cnn` share."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from emospike.models.presets import ModelSettings


class GradientSettings(ModelSettings):
    epochs: NonNegativeInt | None = None
    """Passes over the training samples. With `null`, as many as `presentations` allows, from 5 to 120."""
    presentations: PositiveInt = 100_000
    """The budget of training, where `epochs` is `null`. In samples."""
    clean_draws: int = Field(1, ge=1, le=100)
    """How many times as often as each noisy copy a clean sample is drawn."""
    batch_size: int = Field(32, ge=2)
    """The size of a training batch, evened out over an epoch. In samples."""
    optimiser: Literal["sgd", "adamw", "muon"] = "adamw"
    """`sgd` with momentum, `adamw`, or `muon`: orthogonal steps for convolutions, and AdamW for the rest."""
    learning_rate: PositiveFloat = 0.003
    """The highest learning rate."""
    rate_decay: float | None = Field(None, gt=0, le=1)
    """What the rate is multiplied by after each epoch. With `null`, it warms up and then follows half a cosine."""
    momentum: float = Field(0.9, ge=0, lt=1)
    """SGD's or Muon's momentum, and AdamW's β₁."""
    weight_decay: NonNegativeFloat = 0.05
    """The optimiser's weight decay."""
    label_smoothing: float = Field(0.0, ge=0, lt=1)
    """The share of each target that is spread over all classes."""
    bfloat16: bool = False
    """Whether to train in bfloat16, on a GPU or a processor that has it."""
