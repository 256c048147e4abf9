"""torch's random functions in terms of uniform draws, for both symbolic and real tensors."""

import math
import re
from collections.abc import Callable
from typing import Any

Draw = Callable[[tuple[int, ...]], Any]
_RANDOM_NAME = re.compile(
    r"rand|normal(?!i)|uniform|bernoulli|poisson|nomial|dropout|exponential|geometric|cauchy|gumbel|rrelu|dirichlet"
    r"|standard_gamma|attention|lstm|gru|rnn"
)


def is_random_function(name: str) -> bool:
    return _RANDOM_NAME.search(name) is not None


def _get_shape(size: tuple[Any, ...]) -> tuple[int, ...]:
    return tuple(size[0]) if len(size) == 1 and not isinstance(size[0], int) else size


def _draw_normal(draw: Draw, shape: tuple[int, ...], mean: Any = 0.0, std: Any = 1.0) -> Any:
    """The Box–Muller transform."""
    radius = (-2 * draw(shape).log()).sqrt()
    return radius * (2 * math.pi * draw(shape)).cos() * std + mean


def _draw_normal_like(draw: Draw, mean: Any = 0.0, std: Any = 1.0, size: Any = ()) -> Any:
    shapes = [tuple(size), *(tuple(getattr(operand, "shape", ())) for operand in (mean, std))]
    return _draw_normal(draw, max(shapes, key=math.prod), mean, std)


# Each takes the function that draws uniform numbers, and then torch's arguments other than `dtype` and `device`.
RANDOM_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "rand": lambda draw, *sizes, size=None: draw(_get_shape(sizes or (size,))),
    "rand_like": lambda draw, x: draw(tuple(x.shape)),
    "randn": lambda draw, *sizes, size=None: _draw_normal(draw, _get_shape(sizes or (size,))),
    "randn_like": lambda draw, x: _draw_normal(draw, tuple(x.shape)),
    "normal": _draw_normal_like,
    "bernoulli": lambda draw, x: (draw(tuple(x.shape)) < x) * 1.0,
    "normal_": lambda draw, x, mean=0.0, std=1.0: _draw_normal(draw, tuple(x.shape), mean, std),
    "uniform_": lambda draw, x, low=0.0, high=1.0: draw(tuple(x.shape)) * (high - low) + low,
}
