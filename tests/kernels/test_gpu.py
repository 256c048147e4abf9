"""What only the GPU path has. Its simulation is checked in test_parity.py."""

import numpy as np
import pytest

import emospike
from emospike.utils.devices import count_gpus
from tiny import TINY, tiny

requires_gpu = pytest.mark.skipif(not count_gpus(), reason="needs a CUDA GPU")


@requires_gpu
@pytest.mark.parametrize(("name", "modality"), TINY)
def test_a_model_trained_on_the_gpu_loads_on_the_cpu(name, modality, demo, tmp_path):
    data = demo(modality)
    model = tiny(name, modality, device="cuda").fit(data.samples[:60], data.labels[:60])
    model.save(tmp_path)
    test_samples = data.samples[-40:]
    cpu_labels = emospike.load(tmp_path, "cpu").predict(test_samples)
    assert np.mean(cpu_labels == model.predict(test_samples)) > 0.8
