"""Fused simulation: tensors in, tensors out, and no BindsNET import."""
