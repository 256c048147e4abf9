"""A saved network is recognised by stable identifiers, and not by the Python names of emospike's classes."""

import importlib
import inspect
import pkgutil
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import emospike
import emospike.snn
from emospike import EmospikeError
from emospike.snn import identifiers, state
from emospike.snn.modules.conv_model import ConvModel
from emospike.snn.seen.design import SeenDesign
from emospike.snn.seen.model import SeenModel
from emospike.snn.seen.network import SeenNetwork
from emospike.snn.surrogate import ConvLIFNetwork

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"
# Released model files contain these strings. Add to the list, but never change an entry.
RELEASED_IDENTIFIERS = [
    "Attention",
    "ConductanceNodes",
    "Connection",
    "Conv2d",
    "DelayConnection",
    "DiehlAndCook",
    "EvenWeights",
    "FlattenChannelsLast",
    "GradedLIFNodes",
    "Hebbian",
    "LateralInhibition",
    "LeakyReluNodes",
    "ModuleConnection",
    "OneToOneConnection",
    "PatchConnection",
    "PostPre",
    "RelayNodes",
    "SeenModel",
    "SpatialPath",
    "SpikeRule",
    "StatisticsReadout",
    "Stimulus",
    "StreamConnection",
    "SurrogateLIFNodes",
    "TemporalBlock",
    "Trunk",
    "WeightDependentPostPre",
    "_multiscale",
    "_spatial_to_hidden",
]


def load_identifier_table():
    table = {}
    for load_table in identifiers.TABLE_LOADERS:
        table |= load_table()
    return table


@pytest.fixture
def rename_definitions():
    """A function that renames classes and functions until the test ends. `monkeypatch` can't restore a class's name."""
    originals = []

    def rename(definitions):
        for index, definition in enumerate(definitions):
            originals.append((definition, definition.__name__, definition.__qualname__))
            definition.__name__ = definition.__qualname__ = f"Renamed{index}"

    yield rename
    for definition, name, qualified_name in originals:
        definition.__name__ = name
        definition.__qualname__ = qualified_name


def create_streaming_network():
    return ConvLIFNetwork(ConvModel((4, 16), (4, 4), 3, False, 0, (1, 1), stream=True, read_all=True))


def create_seen_network_without_attention():
    return SeenNetwork(SeenModel(3, SeenDesign(attention=False), 2, 32))


def test_identifiers_are_unique_and_as_released():
    assert sorted(load_identifier_table().values()) == RELEASED_IDENTIFIERS


def test_every_layer_connection_and_rule_has_an_identifier():
    from bindsnet.learning import LearningRule
    from bindsnet.network.nodes import Nodes
    from bindsnet.network.topology import AbstractConnection

    part_classes = set()
    for module_info in pkgutil.iter_modules(emospike.snn.__path__, "emospike.snn."):
        module = importlib.import_module(module_info.name)
        for _, member in inspect.getmembers(module, inspect.isclass):
            if member.__module__ == module.__name__ and issubclass(member, (Nodes, AbstractConnection, LearningRule)):
                part_classes.add(member)
    assert part_classes
    assert not part_classes - load_identifier_table().keys()


@pytest.mark.parametrize("create_network", [create_streaming_network, create_seen_network_without_attention])
def test_description_contains_no_python_name_of_an_emospike_module(create_network, rename_definitions):
    network = create_network()
    expected = state.describe_structure(network)
    classes = {type(module) for module in network.modules()}
    rename_definitions([cls for cls in classes if cls.__module__.startswith("emospike.")])
    assert "Renamed" in str(network)
    assert state.describe_structure(network) == expected


@pytest.mark.parametrize("name", ["stdp-faces", "lif-speech", "seen-eyes"])
def test_saved_model_loads_after_its_parts_are_renamed(name, tmp_path, rename_definitions):
    shutil.unpack_archive(SAVED_DIRECTORY / f"format2-{name}.zip", tmp_path)
    expected = emospike.load(tmp_path, "cpu").get_arrays()
    rename_definitions(load_identifier_table())
    np.testing.assert_equal(emospike.load(tmp_path, "cpu").get_arrays(), expected)


def test_saved_model_is_rejected_by_a_different_structure(tmp_path, monkeypatch):
    shutil.unpack_archive(SAVED_DIRECTORY / "format2-lif-speech.zip", tmp_path)
    monkeypatch.setattr(torch.nn, "MaxPool2d", torch.nn.AvgPool2d)
    with pytest.raises(EmospikeError, match=r"(?s)X_to_lif1 was .*MaxPool2d"):
        emospike.load(tmp_path, "cpu")


def test_user_subclass_does_not_inherit_an_identifier():
    network = create_streaming_network()
    expected = state.describe_structure(network)

    class UserNodes(type(network.lif1)):
        pass

    network.lif1.__class__ = UserNodes
    actual = state.describe_structure(network)
    assert actual["lif1"] == "UserNodes"
    assert state.find_first_difference(expected, actual) == "lif1"


def test_a_model_loads_under_a_torch_that_prints_its_modules_differently(monkeypatch):
    monkeypatch.setattr(torch.nn.BatchNorm2d, "extra_repr", lambda module: f"{module.num_features}, new_option=None")
    assert len(emospike.load("pretrained-speech").classes_) == 6
