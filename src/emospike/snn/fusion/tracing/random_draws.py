"""Trace calls of torch's random functions as numbered draws of a layer."""

from typing import Any

import torch

from emospike.errors import FusionError
from emospike.snn.fusion.tracing import selections
from emospike.snn.fusion.tracing.elementwise import cast
from emospike.snn.fusion.tracing.evaluation import Evaluator
from emospike.snn.fusion.tracing.invariants import Invariant, map_nested
from emospike.snn.fusion.tracing.operands import call_handler
from emospike.snn.fusion.tracing.random_functions import RANDOM_FUNCTIONS
from emospike.snn.fusion.tracing.symbolic import RandomDraw, Shape, SymbolicTensor


class RandomTracer:
    """Numbers the uniform draws of each layer's `forward`, in the order of its calls."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._layer_name: str | None = None
        self._draw_count = 0
        # Paths that make the same draw must get the same source, or their outcomes would never compare equal.
        self._sources: dict[Any, RandomDraw] = {}

    def begin_phase(self, layer_name: str | None) -> None:
        """Start the draws of a layer's `forward`, or with None of a phase that may make none."""
        self._layer_name = layer_name
        self._draw_count = 0

    def trace_call(self, name: str, is_in_place: bool, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return the traced result of the random function `name`."""
        evaluator, layer_name = self._evaluator, self._layer_name
        if layer_name is None:
            raise FusionError(f"it calls `{name}` outside a layer's `forward`")
        operands = map_nested(evaluator.get_content, args)
        if name == "multinomial":
            winners = call_handler(name, selections.choose_winners, operands, kwargs)
            return evaluator.wrap_content(winners, args[0].new_empty((), dtype=torch.int64))

        def draw_uniform(shape: Shape) -> SymbolicTensor:
            key = layer_name, self._draw_count, shape
            self._draw_count += 1
            return self._sources.setdefault(key, RandomDraw(shape, *key[:2])).read_all()

        handler = RANDOM_FUNCTIONS.get(f"{name}_" if is_in_place else name)
        like = next((item for item in (*args, *kwargs.values()) if isinstance(item, torch.Tensor)), torch.empty(()))
        example = like.new_empty((), dtype=kwargs.pop("dtype", None), device=kwargs.pop("device", None))
        if handler is None or example.dtype != torch.float32:
            raise FusionError(f"it draws {example.dtype} random numbers with `{name}`")
        operands, keywords = map_nested(
            lambda x: x.symbolic if isinstance(x, Invariant) else x,
            (operands, map_nested(evaluator.get_content, kwargs)),
        )
        result = cast(call_handler(name, handler, (draw_uniform, *operands), keywords), torch.float32)
        if not is_in_place:
            return evaluator.wrap_content(result, example)
        evaluator.memory.write(args[0], result)
        return args[0]
