"""Models that learn by backpropagation."""
