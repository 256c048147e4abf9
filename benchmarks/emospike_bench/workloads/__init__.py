"""The benchmark workloads, which `registry` lists by name."""
