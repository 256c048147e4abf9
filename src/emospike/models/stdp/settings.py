"""The `stdp` model's settings and presets. docs/models.md explains each."""

from typing import Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    field_validator,
    model_validator,
)

from emospike.data.modalities import ARRAYS, FACES, SPEECH, Modality
from emospike.encoders.contrast import Pair
from emospike.kernels.spec import Dynamics, Presentation, Sharing
from emospike.models.presets import SPEECH_FRONT_END, ModelSettings, Presets

# Like `time`, each of these has a `test_` counterpart, which replaces it after learning.
TEST_NEURON_SETTINGS = ("tau", "inhibition", "refractory")


class StdpSettings(ModelSettings, Dynamics, Presentation):
    """The defaults here are the paper's; the `default` preset changes many."""

    coding: Literal["intensity", "contrast"] = "intensity"
    """`intensity` shows a whole sample at rates that follow its values; `contrast` shows whitened patches as on and off
    inputs."""
    patch: Pair | None = (15, 15)
    """The size of a neuron's receptive field. One number is a square, and `null` the whole input. In pixels or bands ×
    frames."""
    stride: Pair = (15, 15)
    """The step from one patch to the next. In pixels or bands × frames."""
    features: int = Field(50, ge=1, le=16_384)
    """The number of excitatory neurons for each patch."""
    sharing: Sharing = "none"
    """Which positions share their kernels: `none`, those in the same one of the `rows`, or `all`."""
    rate: PositiveFloat = 63.75
    """The brightest input's rate or, with contrast coding, the root mean square of the signed rates. In Hz."""
    scales: tuple[Pair, ...] = Field(((1, 1),), min_length=1)
    """With contrast coding, a pair for each size of patch: how many pixels are averaged into one, down and across."""
    contrast_floor: PositiveFloat = 0.01
    """With contrast coding, what is added to a patch's power before it is divided by the root of that."""
    damping: PositiveFloat = 0.1
    """With contrast coding, the share of the mean variance that is added to each before whitening."""
    centre: bool = True
    """With contrast coding, whether a patch's mean is subtracted."""

    layers: tuple[str, ...] = ()
    """The layers whose spikes the readout sees. With none, all but the input and `Ai`."""
    epochs: NonNegativeInt | None = 1
    """STDP's passes over the samples or patches. With `null`, Diehl and Cook's number for this many `features`."""
    patches: NonNegativeInt = 30_000
    """With contrast coding, how many patches STDP sees in a pass."""

    test_time: float | None = Field(None, gt=0, le=60_000)
    """`time` once STDP is over; `null` keeps it. In ms."""
    test_tau: PositiveFloat | None = None
    """`tau` once STDP is over; `null` keeps it. In ms."""
    test_inhibition: NonNegativeFloat | None = None
    """`inhibition` once STDP is over; `null` keeps it. In leak conductances."""
    test_refractory: NonNegativeFloat | None = None
    """`refractory` once STDP is over; `null` keeps it. In ms."""
    active_share: float | None = Field(None, gt=0, lt=1)
    """After STDP, thresholds are set so that this share of training inputs would drive a neuron past its own; `null`
    keeps the learned ones."""

    regions: Pair | None = None
    """The grid of overlapping regions in which counts are pooled. With `null`, every count is a feature."""
    spread: bool = False
    """Whether each region gives its counts' variance as well as their mean."""
    mirror: bool = False
    """Whether an image's mirror image is shown too."""
    readout: Literal["vote", "ridge", "kernel"] = "vote"
    """A `vote` of labelled neurons, `ridge` regression, or ridge regression with a quadratic `kernel`."""
    penalty: PositiveFloat = 0.4
    """The `ridge` or `kernel` readout's regularisation."""
    gamma: PositiveFloat = 1.5
    """The `kernel` readout's sharpness. The higher it is, the more its quadratic term counts."""
    bypass: bool = False
    """Whether to leave out the network and read the input rates, as a control."""
    k_means: bool = False
    """Whether k-means centroids with ReLUs replace the network, as its non-spiking control."""

    @field_validator("patch", "stride", "regions", mode="before")
    @classmethod
    def _expand_square_size(cls, size: Any) -> Any:
        return (size, size) if isinstance(size, int) else size

    @field_validator("layers", mode="before")
    @classmethod
    def _wrap_single_layer(cls, layers: Any) -> Any:
        return (layers,) if isinstance(layers, str) else layers

    @model_validator(mode="before")
    @classmethod
    def _derive_learning_rate(cls, values: Any) -> Any:
        """Replace a `learning_rate` of None. A small network gets a low rate, as each neuron covers many samples."""
        feature_count = values.get("features", 50)
        if values.get("learning_rate", 0) is None and isinstance(feature_count, int):
            return values | {"learning_rate": min(0.0003 * abs(feature_count) ** 0.5, 0.01)}
        return values

    @model_validator(mode="after")
    def _check_consistency(self) -> "StdpSettings":
        if self.coding == "contrast" and self.sharing != "rows":
            raise ValueError("contrast coding always shares kernels (sharing=rows); for others use --preset paper")
        if self.k_means and (self.coding != "contrast" or self.bypass):
            raise ValueError(
                f"k_means needs coding=contrast and bypass=False, but coding={self.coding} and bypass={self.bypass}"
            )
        min_time = min(self.time, self.test_time or self.time)
        if min_time < self.dt:
            raise ValueError(f"time and test_time must be at least one step of dt={self.dt:g} ms, not {min_time:g} ms")
        self.create_spike_code()  # raises an error for an invalid `code` or `code_settings`
        return self

    def count_passes(self) -> int:
        """Return `epochs` or, if it is None, Diehl and Cook's: 1, 3, 7 and 15 for 100, 400, 1,600 and 6,400 neurons."""
        if self.epochs is not None:
            return self.epochs
        return max(1, round(self.features**0.5 / 5 - 1))

    def get_test_presentation(self) -> "StdpSettings":
        """Return a copy in which each `test_` setting that is not None replaces its counterpart."""
        test_values = {name: getattr(self, f"test_{name}") for name in ("time", *TEST_NEURON_SETTINGS)}
        return self.model_copy(update={name: value for name, value in test_values.items() if value is not None})


_CONTRAST: dict[str, Any] = {
    "coding": "contrast",
    "sharing": "rows",
    "features": 64,
    "code": "regular",
    "time": 30,
    "min_spikes": 0,
    "w_max": 1.6,
    "inhibition": 21.6,
    "tau": 20,
    "tau_theta": 1e5,
    "test_tau": 5,
    "test_refractory": 0,
    "readout": "ridge",
}
_FACES: dict[str, Any] = {
    "encoder": ["despeckle", "face-crop"],
    "patch": 5,
    "stride": 2,
    "scales": ((1, 1), (2, 2), (3, 3)),
    "contrast_floor": 0.002,
    "damping": 0.7,
    "rate": 300,
    "weight_mean": 0.0475,
    "learning_rate": 0.004,
    "trace_target": 0.8,
    "test_time": 16,
    "test_inhibition": 0.0635,
    "active_share": 0.15,
    "regions": 6,
    "mirror": True,
    "readout": "kernel",
    "penalty": 0.7,
    "balance": 0.0,
}
_SPEECH: dict[str, Any] = SPEECH_FRONT_END | {
    "encoder": ["dehum", *SPEECH_FRONT_END["encoder"]],
    "patch": (16, 8),
    "stride": (8, 2),
    "scales": ((1, 1), (4, 1), (4, 4), (2, 3), (1, 3), (4, 8)),
    "features": 160,
    "contrast_floor": 0.3,
    "damping": 0.5,
    "rate": 80,
    "weight_mean": 0.0633,
    "learning_rate": 0.001,
    "theta_plus": 0.02,
    "patches": 15_000,
    "test_time": 60,
    "test_inhibition": 0,
    "active_share": 0.5,
    "regions": 1,
    "spread": True,
    "penalty": 0.45,
    "noisy_copies": 3,
    "augment": 1.3,
}
_DEFAULT: dict[Modality, dict[str, Any]] = {
    FACES: _CONTRAST | _FACES | {"face-crop.align": True},
    SPEECH: _CONTRAST | _SPEECH,
    ARRAYS: _CONTRAST | _FACES | {"encoder": [], "mirror": False},
}
PRESETS: Presets = {
    "default": _DEFAULT,
    # Three controls: random weights, the readout on the input neurons' rates, and k-means instead of the network.
    "untrained": {modality: values | {"learning_rate": 0} for modality, values in _DEFAULT.items()},
    "no-network": {modality: values | {"bypass": True} for modality, values in _DEFAULT.items()},
    "k-means": {modality: values | {"k_means": True} for modality, values in _DEFAULT.items()},
    "paper": {
        FACES: {"encoder": ["face-crop", "log"], "face-crop.size": 100},
        SPEECH: {
            "encoder": ["mfcc"],
            "mfcc.frames": 388,
            "patch": (40, 10),
            "stride": (40, 10),
            # MFCCs keep every input near 50 Hz. With the faces' values, thresholds would rise until nothing fired.
            "weight_mean": 0.016,
            "trace_target": 1.0,
        },
        ARRAYS: {},
    },
    "diehl-cook": {ARRAYS: {"patch": None, "features": 400, "epochs": None, "learning_rate": None}},
}
