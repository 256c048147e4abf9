"""The default models' whole `fit` and `predict`, from files, on each device."""

from collections.abc import Iterator
from functools import partial

import emospike
from emospike.data.modalities import Modality
from emospike_bench.inputs import find_corpus
from emospike_bench.timing import Case, Run, Scope


def generate_cases(modality: Modality, learning: bool, scope: Scope) -> Iterator[Case]:
    corpus = find_corpus(modality, scope.corpora) or f"demo-{modality}"
    data = emospike.load_dataset(corpus)

    def prepare(device: str) -> Run:
        model = emospike.STDPClassifier(device=device).fit(data.samples, data.labels)

        def run() -> None:
            if learning:
                model.fit(data.samples, data.labels)
            else:
                model.predict(data.samples)

        return run

    yield from (Case("emospike", device, len(data), partial(prepare, device), corpus) for device in scope.devices)
