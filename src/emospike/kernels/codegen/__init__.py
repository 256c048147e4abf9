"""Source generation and caching that the CPU and GPU back ends share."""
