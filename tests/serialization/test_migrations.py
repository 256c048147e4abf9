"""Migrations convert an earlier format once, and leave the current format unchanged."""

import copy
import shutil
from pathlib import Path

import numpy as np
import pytest

from emospike.serialization.migrations import migrate_model
from emospike.serialization.model_files import read_model

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"


@pytest.fixture
def format_1_model(tmp_path):
    shutil.unpack_archive(SAVED_DIRECTORY / "format1-stdp-faces.zip", tmp_path)
    return read_model(tmp_path)


def test_format_1_stdp_weights_and_their_limit_are_scaled_alike(format_1_model):
    description, arrays, _ = format_1_model
    original_weights = arrays["weights"]
    original_limit = description["settings"]["w_max"]
    migrate_model(description, arrays)
    scale = description["settings"]["w_max"] / original_limit
    assert scale > 1
    np.testing.assert_allclose(arrays["network.X_to_Ae.w"], original_weights * scale, rtol=1e-6)


def test_migration_is_idempotent(format_1_model):
    description, arrays, _ = format_1_model
    migrate_model(description, arrays)
    expected = copy.deepcopy((description, arrays))
    migrate_model(description, arrays)
    np.testing.assert_equal((description, arrays), expected)


def test_earlier_encoder_settings_apply_only_where_none_was_saved():
    description = {"format": 2, "encoders": {"eye-clip": {"binning": True}, "speech-crop": {}, "face-crop": {}}}
    migrate_model(description, {})
    assert description["encoders"] == {
        "eye-clip": {"binning": True},
        "speech-crop": {"detector": "rules"},
        "face-crop": {},
    }
