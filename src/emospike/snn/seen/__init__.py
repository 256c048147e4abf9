"""The Spiking Eye Emotion Network of Zhang et al. (2023)."""
