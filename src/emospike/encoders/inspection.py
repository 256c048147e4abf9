"""Find every sample that training would skip, without training."""

import os
from collections.abc import Iterable

from emospike.data.dataset import Dataset
from emospike.data.loading import inspect_dataset
from emospike.data.modalities import Modality
from emospike.encoders.front_end import FrontEnd


def inspect_encodability(
    source: str | os.PathLike[str],
    modality: Modality | None = None,
    subjects: str | None = None,
    classes: Iterable[str] = (),
) -> Dataset:
    """Inspect `source` as `inspect_dataset` does, and also skip the samples that the modality's encoders reject.

    For faces, those are the images in which no face is detected.
    """
    dataset = inspect_dataset(source, modality, subjects, classes)
    if not dataset.modality.screening_encoders:
        return dataset
    samples = list(dataset.samples)
    front_end = FrontEnd.build(dataset.modality, {name: {} for name in dataset.modality.screening_encoders})
    errors = front_end.adapt_to(samples).find_encoding_errors(samples)
    return dataset.skip_rows(errors)
