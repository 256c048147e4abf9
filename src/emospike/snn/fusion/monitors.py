"""Record inside the kernel, and leave each `Monitor` as the step loop would."""

import copyreg
from collections import deque
from functools import partial
from typing import Any

import torch
from bindsnet.network.monitors import Monitor

from emospike.errors import FusionError
from emospike.kernels.ir.plan import Plan, Scope
from emospike.snn.fusion.bindings import Arguments, KernelBindings
from emospike.snn.fusion.calls import Call
from emospike.snn.fusion.guards import Guards
from emospike.snn.fusion.tracing.memory import State
from emospike.snn.fusion.tracing.reachability import is_stock_method
from emospike.snn.fusion.tracing.step import attribute_errors
from emospike.snn.fusion.tracing.substitutions import TEMPORARIES


class ChunkedMonitor(Monitor):
    """A `Monitor` that keeps each run's steps as one tensor, until someone reads `recording`.

    Splitting a run into a tensor for each step, and joining those in `get`, takes longer than a small network's kernel.
    """

    _chunks: dict[str, deque[torch.Tensor]]

    @property
    def recording(self) -> dict[str, list[Any]]:
        attributes = self.__dict__
        chunks, self._chunks = self._chunks, {}
        if attributes["recording"] is None:
            attributes["recording"] = {name: [[] for _ in range(self.time or 0)] for name in self.state_vars}
        for name, pending in chunks.items():
            for steps in pending:
                _append_steps(self, attributes["recording"][name], steps)
        return attributes["recording"]

    @recording.setter
    def recording(self, recording: dict[str, list[Any]] | None) -> None:
        self.__dict__["recording"] = recording
        self._chunks = {}

    def add_steps(self, name: str, steps: torch.Tensor) -> None:
        self.clean = False
        pending = self._chunks.setdefault(name, deque())
        pending.append(steps)
        if self.time is not None and (len(steps) >= self.time or len(pending) > 2 * self.time):
            latest = steps if len(steps) >= self.time else torch.cat(tuple(pending))
            self._chunks[name] = deque([latest[len(latest) - self.time :]])

    def get(self, var: str) -> torch.Tensor:
        recording = vars(self)["recording"]
        has_older_steps = recording and recording[var] and torch.is_tensor(recording[var][-1])
        if self.clean or has_older_steps or var not in self._chunks:
            return super().get(var)
        if self.time is not None:
            return torch.cat(tuple(self._chunks[var]))[-self.time :]
        pending = self._chunks.pop(var)
        return pending[0] if len(pending) == 1 else torch.cat(tuple(pending))

    def reset_state_variables(self) -> None:
        self.recording = None
        self.clean = True

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle is a plain `Monitor`."""
        attributes = {"recording": self.recording} | vars(self)
        del attributes["_chunks"]
        return copyreg._reconstructor, (Monitor, object, None), attributes  # type: ignore[attr-defined]


def restore_monitor(monitor: Any) -> None:
    """Make a `ChunkedMonitor` a plain `Monitor` again."""
    if type(monitor) is ChunkedMonitor:
        recording = monitor.recording
        del monitor._chunks
        monitor.__class__ = Monitor
        monitor.recording = recording


def guard_monitors(guards: Guards, network: Any) -> None:
    """Stock monitors become `ChunkedMonitor`s here, since their class is guarded."""
    for monitor in network.monitors.values():
        is_stock = is_stock_method(monitor, "get", "Monitor.get") and "reset_state_variables" not in vars(monitor)
        if type(monitor) is Monitor and is_stock:
            monitor._chunks = {}
            monitor.__class__ = ChunkedMonitor
        guards.add_class(monitor)
        for name in ("record", "obj", "state_vars", "sparse"):
            if hasattr(monitor, name):
                guards.add_attribute(monitor, name)
        if isinstance(variables := getattr(monitor, "state_vars", None), list):
            guards.add_check(variables.copy)


def bind_monitors(network: Any, call: Call, plan: Plan, bindings: KernelBindings) -> None:
    states = {(id(slot.namespace.part), slot.key): state for state in bindings.states for slot in state.slots}
    for name, monitor in network.monitors.items():
        with attribute_errors(f"monitor {name} ({type(monitor).__name__})"):
            if not is_stock_method(monitor, "record", "Monitor.record"):
                raise FusionError("only the `record` of a Monitor can run inside a kernel")
            for variable in monitor.state_vars:
                is_computed = hasattr(type(monitor.obj), variable) and variable not in vars(monitor.obj)
                if is_computed or variable in TEMPORARIES or not torch.is_tensor(getattr(monitor.obj, variable, None)):
                    raise FusionError(f"no kernel holds `{variable}`")
                if state := states.get((id(monitor.obj), variable)):
                    _bind_state(monitor, variable, state, call, plan, bindings)
                else:
                    _bind_constant(monitor, variable, call, bindings)


def _bind_constant(monitor: Any, variable: str, call: Call, bindings: KernelBindings) -> None:
    """It is copied before the launch, since `normalize` may change it afterwards."""

    def repeat_value() -> torch.Tensor:
        value = getattr(monitor.obj, variable)
        return torch.stack([value] * call.step_count)

    array = bindings.add_array("recording", Scope.TABLE, repeat_value)
    bindings.finalizers.append(lambda arguments: _hand_over(monitor, variable, arguments[array.name]))


def _bind_state(monitor: Any, variable: str, state: State, call: Call, plan: Plan, bindings: KernelBindings) -> None:
    array, _, arrange = bindings.states[state]
    shape, size, order = state.shape, state.size, None
    if arrange:
        elements = arrange(torch.arange(state.size, device=bindings.device).view(state.shape)).flatten()
        shape, size, order = (len(elements),), len(elements), elements.argsort()[: state.size]
    allocate = partial(torch.empty, dtype=state.dtype, device=bindings.device)
    recording = bindings.add_array("recording", Scope.TABLE, lambda: allocate((call.step_count, *shape)), array.kind)
    is_per_sample = array.scope in (Scope.SAMPLE, Scope.SAMPLE_SYNAPSE)
    plan.recorded.append((array, size // plan.batch_size if is_per_sample else size, recording))

    def finalize(arguments: Arguments) -> None:
        steps = arguments[recording.name]
        _hand_over(monitor, variable, steps if order is None else steps[:, order].view(-1, *state.shape))

    bindings.finalizers.append(finalize)


def _hand_over(monitor: Any, variable: str, steps: torch.Tensor) -> None:
    if monitor.time is not None and len(steps) > monitor.time:
        steps = steps[len(steps) - monitor.time :]
    steps = steps.to(monitor.device)
    if type(monitor) is ChunkedMonitor and not monitor.sparse:
        monitor.add_steps(variable, steps)
    else:
        monitor.clean = False
        _append_steps(monitor, monitor.recording[variable], steps)


def _append_steps(monitor: Any, records: list[Any], steps: torch.Tensor) -> None:
    new_records = steps.unsqueeze(1).unbind()
    records.extend([record.to_sparse() for record in new_records] if monitor.sparse else new_records)
    if monitor.time is not None:
        del records[: len(new_records)]
