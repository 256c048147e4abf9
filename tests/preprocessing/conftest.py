import numpy as np
import pytest

from emospike.data.samples import decode_sample
from emospike.io.audio import SAMPLE_RATE


@pytest.fixture(scope="session")
def clips(demo):
    """Return demo speech clips with half a second of faint noise at each end."""
    pause = 3e-4 * np.random.default_rng(0).standard_normal(SAMPLE_RATE // 2).astype("f")
    return [np.concatenate([pause, decode_sample(path, "speech"), pause]) for path in demo("speech").samples[::17]]
