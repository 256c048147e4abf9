"""Run one step of a network's own code on symbolic tensors, and record what it reads and writes."""
