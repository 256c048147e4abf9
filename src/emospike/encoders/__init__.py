"""Encoders turn raw samples into arrays for a model. One registry serves every model."""

from emospike.encoders import contrast, events, faces, speech, spikes
from emospike.encoders.registry import Encoder, create, names, register
from emospike.encoders.spikes import SpikeCode

__all__ = ["Encoder", "SpikeCode", "contrast", "create", "events", "faces", "names", "register", "speech", "spikes"]
