"""The Diehl–Cook model: input coding, STDP, pooling and a readout."""
