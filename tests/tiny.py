"""Minimal settings for each model and modality, so that tests train quickly."""

import emospike

_CONVOLUTIONAL_SETTINGS = {"channels": (4, 8), "pooling": (4, 2), "epochs": 2, "noisy_copies": 0.2}
TINY = {
    ("stdp", "faces"): {"features": 8, "patches": 500, "stride": 4, "regions": 3, "face-crop.align": False},
    ("stdp", "speech"): {
        "features": 8,
        "patches": 500,
        "patch": (4, 4),
        "stride": (16, 4),
        "scales": [(1, 1), (2, 2)],
        "noisy_copies": 0.5,
    },
    ("stdp:paper", "faces"): {"features": 6, "face-crop.size": 30},
    ("lif", "faces"): _CONVOLUTIONAL_SETTINGS | {"face-crop.align": False, "batch_size": 32},
    ("lif", "speech"): _CONVOLUTIONAL_SETTINGS,
    ("lif:binary", "faces"): _CONVOLUTIONAL_SETTINGS,
    ("lif:binary", "speech"): _CONVOLUTIONAL_SETTINGS,
    ("svm", "faces"): {"hog.cell": 12},
    ("svm:matched", "speech"): {"cepstra": 8, "noisy_copies": 0.5},
    ("cnn", "speech"): _CONVOLUTIONAL_SETTINGS,
    ("cnn", "faces"): {"backbone": "test_resnet", "pretrained": False, "backbone_size": 32, "epochs": 2},
    ("seen", "eyes"): {"eye-clip.size": 32, "epochs": 10, "test_windows": 2, "batch_size": 8},
}
STDP_FLAGS = [argument for key, value in TINY["stdp", "faces"].items() for argument in ("--set", f"{key}={value}")]


def tiny(name, modality, **overrides):
    """Return the classifier `name` ("kind" or "kind:preset") with its `TINY` settings and `overrides`.

    The default device is the CPU, where results are bit-exact.
    """
    kind, _, preset = name.partition(":")
    classifier_class = getattr(emospike, f"{kind.upper()}Classifier")
    settings = {"device": "cpu"} | TINY[name, modality] | overrides
    return classifier_class(preset=preset or "default", **settings)
