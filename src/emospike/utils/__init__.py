"""General utilities: atomic writes, the cache, CSV output, devices, hashing, progress, random numbers and threads."""
