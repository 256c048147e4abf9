"""PyTorch modules and autograd functions for the surrogate-gradient networks."""
