"""Noise for greyscale images on 0..1."""

import numpy as np

from emospike.preprocessing.noise.registry import register_noise


@register_noise("salt-pepper", "image", min_level=0, max_level=1)
def add_salt_and_pepper(image: np.ndarray, probability: float, rng: np.random.Generator) -> np.ndarray:
    """Replace each pixel of `image`, with `probability`, by 0 or 1."""
    uniform = rng.random(image.shape, np.float32)
    return np.where(uniform < probability, uniform < probability / 2, image)


@register_noise("gaussian", "image", min_level=0, max_level=10)
def add_gaussian_noise(image: np.ndarray, deviation: float, rng: np.random.Generator) -> np.ndarray:
    """Add Gaussian noise with standard `deviation` to `image`, and clip the result to 0..1."""
    return np.clip(image + deviation * rng.standard_normal(image.shape, np.float32), 0, 1)
