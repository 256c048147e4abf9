"""The identifiers under which emospike's network parts are saved, independent of their Python names.

A saved model lists the identifiers of its parts, and loads only into a network with the same list. So a class or
method below may be renamed or moved, but its identifier must never change.

Each table imports its modules on first use, so that loading one model does not import the other models.
"""

from functools import cache
from typing import Any

IdentifierTable = dict[object, str]


def get_identifier(definition: Any) -> str | None:
    """Return the identifier of a class, function or bound method, or None if it is not an emospike network part."""
    definition = getattr(definition, "__func__", definition)
    module_name = getattr(definition, "__module__", None) or ""
    if not module_name.startswith("emospike."):
        return None
    for load_table in TABLE_LOADERS:
        table = load_table()
        if definition in table:
            return table[definition]
    return None


@cache
def _load_common_table() -> IdentifierTable:
    from emospike.snn import base_classes, conductance, connections, rules

    return {
        base_classes.Stimulus: "Stimulus",
        base_classes.Connection: "Connection",
        conductance.ConductanceNodes: "ConductanceNodes",
        conductance.RelayNodes: "RelayNodes",
        conductance.OneToOneConnection: "OneToOneConnection",
        conductance.LateralInhibition: "LateralInhibition",
        conductance.PatchConnection: "PatchConnection",
        connections.DelayConnection: "DelayConnection",
        rules.SpikeRule: "SpikeRule",
        rules.PostPre: "PostPre",
        rules.WeightDependentPostPre: "WeightDependentPostPre",
        rules.Hebbian: "Hebbian",
        rules.DiehlAndCook: "DiehlAndCook",
    }


@cache
def _load_surrogate_table() -> IdentifierTable:
    from emospike.snn import graded, surrogate, temporal
    from emospike.snn.modules import conv_model, sparse_conv, temporal_model

    return {
        surrogate.SurrogateLIFNodes: "SurrogateLIFNodes",
        surrogate.LeakyReluNodes: "LeakyReluNodes",
        surrogate.ModuleConnection: "ModuleConnection",
        graded.GradedLIFNodes: "GradedLIFNodes",
        temporal.StreamConnection: "StreamConnection",
        temporal_model.TemporalBlock: "TemporalBlock",
        temporal_model.StatisticsReadout: "StatisticsReadout",
        conv_model.FlattenChannelsLast: "FlattenChannelsLast",
        # It replaced torch's `Conv2d`, and computes the same function.
        sparse_conv.SparseConv2d: "Conv2d",
    }


@cache
def _load_seen_table() -> IdentifierTable:
    from emospike.snn.seen import layers, model, network

    return {
        layers.Attention: "Attention",
        layers.EvenWeights: "EvenWeights",
        layers.Trunk: "Trunk",
        model.SeenModel: "SeenModel",
        network.SpatialPath: "SpatialPath",
        network.SeenNetwork._multiscale: "_multiscale",
        network.SeenNetwork._spatial_to_hidden: "_spatial_to_hidden",
    }


# In increasing order of import cost: a lookup stops at the first table that has the definition.
TABLE_LOADERS = (_load_common_table, _load_surrogate_table, _load_seen_table)
