"""The networks, as BindsNET `Nodes`, `Connection`s, `LearningRule`s and `Network`s, and their fusion into kernels."""

from emospike.snn.lazy_import import defer_bindsnet

defer_bindsnet()
