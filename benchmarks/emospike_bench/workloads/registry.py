"""The workloads by name. A workload's module, with the libraries that it needs, is imported only when it is chosen."""

import importlib
from collections.abc import Iterator
from typing import Any

from emospike.data.modalities import FACES, SPEECH
from emospike_bench.timing import Case, Scope

FUSED_NETWORKS = ("fuse-diehl-cook", "fuse-own-neuron", "fuse-conv", "fuse-mstdp", "fuse-mstdpet")
ENCODERS = (
    "poisson",
    "regular",
    "contrast",
    "event-frame",
    "eye-clip",
    "face-crop",
    "despeckle",
    "log",
    "hog",
    "log-mel",
    "mfcc",
)
# Each workload's `module.function`, followed by the arguments that come before the scope.
WORKLOADS: dict[str, tuple[Any, ...]] = {
    "stdp-train": ("stdp.generate_cases", FACES, True),
    "stdp-infer": ("stdp.generate_cases", FACES, False),
    "stdp-train-many": ("stdp.generate_concurrent_cases",),
    "speech-train": ("stdp.generate_cases", SPEECH, True),
    "speech-infer": ("stdp.generate_cases", SPEECH, False),
    "neurons-train": ("stdp.generate_neuron_cases", True),
    "neurons-infer": ("stdp.generate_neuron_cases", False),
    "batch-train": ("diehl_cook.generate_batch_cases",),
    "batch-infer": ("stdp.generate_batch_cases",),
    "diehl-cook-batch-1": ("diehl_cook.generate_neuron_cases", 1),
    "diehl-cook-batch-32": ("diehl_cook.generate_neuron_cases", 32),
    "digit-loop": ("scripts.generate_loop_cases",),
    "cuba": ("cuba.generate_cases",),
    "fuse-own-rule": ("scripts.generate_rule_cases",),
    "fuse-single-steps": ("scripts.generate_step_cases",),
    **{name: ("fused_networks.generate_cases", name) for name in FUSED_NETWORKS},
    **{
        f"default-{modality}-{stage}": ("estimators.generate_cases", modality, stage == "train")
        for modality in (FACES, SPEECH)
        for stage in ("train", "predict")
    },
    "video-timeline": ("recordings.generate_timeline_cases", FACES),
    "speech-timeline": ("recordings.generate_timeline_cases", SPEECH),
    "live-video": ("recordings.generate_live_cases", FACES),
    "live-speech": ("recordings.generate_live_cases", SPEECH),
    "lif-train": ("lif.generate_cases", True),
    "lif-infer": ("lif.generate_cases", False),
    "seen-train": ("seen.generate_cases", True),
    "seen-infer": ("seen.generate_cases", False),
    "seen-weight-copy": ("seen.generate_weight_copy_cases",),
    **{f"encode-{name}": ("encoders.generate_encoder_cases", name) for name in ENCODERS},
    **{f"command-{name}": ("commands.generate_command_cases", name) for name in ("help", "train", "predict")},
}
QUICK_WORKLOADS = [
    "stdp-train",
    "stdp-infer",
    "fuse-diehl-cook",
    "seen-train",
    "seen-infer",
    "encode-poisson",
    "encode-event-frame",
    "encode-log-mel",
]


def generate_cases(name: str, scope: Scope) -> Iterator[Case]:
    """Import the workload `name`, and return its cases within `scope`."""
    target, *arguments = WORKLOADS[name]
    module, _, function = target.partition(".")
    return getattr(importlib.import_module(f"{__package__}.{module}"), function)(*arguments, scope)
