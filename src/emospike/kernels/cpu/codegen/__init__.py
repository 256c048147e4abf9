"""From a `Plan` of a network to the source of one kernel, which both Numba and Triton compile."""
