"""Edited code never gets cached results, and a saved model detects an encoder that has changed."""

import ast
import importlib
import json
import linecache
import runpy
import subprocess
import sys

import numpy as np
import pytest

import emospike
from emospike import EmospikeError, encoders
from emospike.encoders import events
from emospike.encoders.front_end import FrontEnd
from emospike.io import images
from emospike.io.events import nmnist
from emospike.preprocessing.noise.registry import NOISE_KINDS
from emospike.utils.code_digest import compute_code_digest

NOTEBOOK = """
import functools
import numpy as np
from emospike.encoders import Encoder

GAINS = {"all": np.array([2.0])}

@functools.cache
def offset(size=3):
    return size

class Base(Encoder):
    def scaled(self, sample):
        return np.asarray(sample) * GAINS["all"] + offset() + 4

class UserEncoder(Base):
    power: int = 1

    def __call__(self, sample):
        import user_helpers
        return user_helpers.finish(self.scaled(sample) ** self.power) - 5
"""
IMAGE = np.random.default_rng(0).random((16, 16))


def run_notebook_cell(source, namespace, monkeypatch):
    """Execute `source` as IPython does: one statement at a time, with its lines only in `linecache`."""
    name = f"<cell-{hash(source)}>"
    monkeypatch.setitem(linecache.cache, name, (len(source), None, source.splitlines(keepends=True), name))
    for statement in ast.parse(source).body:
        exec(compile(ast.Module([statement], []), name, "exec"), namespace)


@pytest.fixture
def build_front_end(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def build(old="", new=""):
        (tmp_path / "user_helpers.py").write_text("def finish(x):\n    return x * 6".replace(old, new))
        sys.modules.pop("user_helpers", None)
        namespace = {"__name__": "__main__"}
        run_notebook_cell(NOTEBOOK.replace(old, new), namespace, monkeypatch)
        return FrontEnd(FrontEnd.build("faces", {}).modality, {"custom": namespace["UserEncoder"]()})

    return build


@pytest.mark.parametrize("old", ["2.0", "=3", "+ 4", "- 5", "* 6", "= 1"])
def test_any_edit_invalidates_the_cache_and_the_saved_version(build_front_end, old):
    (before,) = build_front_end().encode([IMAGE])
    recorded = json.loads(json.dumps(build_front_end().describe_versions()))
    edited = build_front_end(old, old[:-1] + "7")
    assert edited.compute_digest() is not None
    (after,) = edited.encode([IMAGE])
    assert np.array_equal(after, edited.encode_one(IMAGE))
    assert not np.array_equal(after, before)
    with pytest.raises(EmospikeError, match="'custom' is not the one"):
        edited.require_versions(recorded)


def test_a_file_that_the_code_names_is_part_of_the_key(build_front_end, tmp_path):
    front_end = build_front_end("+ 4", f"+ np.loadtxt({str(tmp_path / 'gain.txt')!r})")
    for gain in ("1", "20"):
        (tmp_path / "gain.txt").write_text(gain)
        np.testing.assert_array_equal(front_end.encode([IMAGE])[0], front_end.encode_one(IMAGE))


def test_an_edit_outside_the_encoder_does_not_change_the_key(build_front_end):
    expected = build_front_end().compute_digest()
    assert expected is not None
    assert build_front_end("class Base", "# A comment\n\nclass Base").compute_digest() == expected


def test_an_equivalent_rewrite_changes_the_key_but_not_the_saved_version(build_front_end):
    original = build_front_end()
    identity = original.compute_digest()
    recorded = original.describe_versions()
    rewritten = build_front_end("+ 4", "+ 1 + 3.00001")
    rewritten.require_versions(recorded)
    assert rewritten.compute_digest() != identity


def test_a_new_version_number_is_detected(build_front_end):
    recorded = build_front_end().describe_versions()
    with pytest.raises(EmospikeError, match="'custom' is not the one"):
        build_front_end("    power", "    version = 2\n    power").require_versions(recorded)


def test_an_unrepeatable_encoder_has_no_key(build_front_end):
    assert build_front_end("    power", "    repeatable = False\n    power").compute_digest() is None


@pytest.mark.parametrize(
    ("module", "name"), [(events, "accumulate_events"), (images, "_convert_to_greyscale"), (nmnist, "_read_events")]
)
def test_keys_depend_on_kernels_and_readers(module, name, monkeypatch):
    front_end = FrontEnd.build("eyes", {"eye-clip": {}})
    before = front_end.compute_digest()
    monkeypatch.setattr(module, name, lambda *_: 0)
    assert front_end.compute_digest() not in (before, None)


def test_keys_are_the_same_in_every_process_and_after_use():
    chains = {"faces": ["despeckle", "face-crop", "hog"], "speech": ["log-mel"], "eyes": ["eye-clip"]}
    front_ends = [FrontEnd.build(modality, {name: {} for name in names}) for modality, names in chains.items()]
    assert all(version["answer"] for front_end in front_ends for version in front_end.describe_versions().values())
    program = f"""
from emospike.encoders.front_end import FrontEnd
for modality, names in {chains}.items():
    print(FrontEnd.build(modality, {{name: {{}} for name in names}}).compute_digest())"""
    subprocess_keys = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert subprocess_keys == [front_end.compute_digest() for front_end in front_ends]


@pytest.mark.parametrize("name", encoders.names())
def test_every_stock_encoder_has_a_key(name):
    assert FrontEnd.build("arrays", {name: {}}).compute_digest() is not None


def test_a_closure_value_is_part_of_the_key():
    def create_scaler(gain):
        return lambda sample: sample * gain

    first, second, third = (compute_code_digest(create_scaler(gain)) for gain in (1, 1, 2))
    assert first == second != third


def test_code_without_source_has_no_key():
    namespace = {"__name__": "__main__"}
    exec(NOTEBOOK, namespace)
    assert compute_code_digest(namespace["UserEncoder"]) is None


def test_lambdas_on_one_line_have_no_key():
    functions = [lambda sample: sample + 1, lambda sample: sample + 2]
    assert list(map(compute_code_digest, functions)) == [None, None]


def test_code_whose_file_was_edited_after_loading_has_no_key(tmp_path):
    path = tmp_path / "scaling.py"
    path.write_text("def scale(sample):\n    return sample * 11\n")
    loaded = runpy.run_path(str(path))["scale"]
    path.write_text("def scale(sample):\n    return sample * 222\n")
    assert compute_code_digest(loaded) is None
    assert compute_code_digest(runpy.run_path(str(path))["scale"]) is not None


def test_a_library_from_another_environment_is_hashed_by_its_installation(tmp_path, monkeypatch):
    packages = tmp_path / "site-packages"
    packages.mkdir()
    (packages / "external_library.py").write_text("calls = []\ndef scale(x):\n    calls.append(x)\n")
    monkeypatch.syspath_prepend(packages)
    scale = importlib.import_module("external_library").scale

    def scale_image():
        return scale(IMAGE)

    before = compute_code_digest(scale_image)
    scale(1)
    assert compute_code_digest(scale_image) == before


def test_a_class_whose_module_is_a_descriptor_is_hashed():
    first, second = (type("Slotted", (), {"__module__": property(), "gain": gain}) for gain in (1, 2))
    assert compute_code_digest(first) != compute_code_digest(second)


def test_accessing_a_public_name_does_not_change_the_key(monkeypatch):
    def raise_error():
        raise emospike.FusionError

    monkeypatch.delitem(vars(emospike), "FusionError", raising=False)
    expected = compute_code_digest(raise_error)
    with pytest.raises(EmospikeError):
        raise_error()
    assert compute_code_digest(raise_error) == expected


def test_an_edited_noise_function_changes_the_cache_key(monkeypatch):
    front_end = FrontEnd.build("faces", {"hog": {}})
    original_key = front_end.compute_digest()
    edited_kind = NOISE_KINDS["gaussian"]._replace(function=lambda image, level, rng: image)
    monkeypatch.setitem(NOISE_KINDS, "gaussian", edited_kind)
    assert front_end.compute_digest() not in (original_key, None)
