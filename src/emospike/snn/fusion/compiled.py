"""Compile a network for a call, and keep each kernel for as long as its guards hold."""

import threading
from dataclasses import dataclass
from typing import Any

import torch
from bindsnet.network import Network

from emospike.errors import FusionError
from emospike.kernels.cpu.kernel import CpuKernel
from emospike.kernels.ir.plan import Plan
from emospike.kernels.kernel import Kernel
from emospike.snn.fusion.bindings import KernelBindings
from emospike.snn.fusion.calls import Call, Task
from emospike.snn.fusion.guards import Guards
from emospike.snn.fusion.lowering import normalization
from emospike.snn.fusion.lowering.context import Context
from emospike.snn.fusion.lowering.plan import lower_trace
from emospike.snn.fusion.monitors import bind_monitors, guard_monitors
from emospike.snn.fusion.scratch import use_scratch_state
from emospike.snn.fusion.step_loop import StepLoopError, warm_up
from emospike.snn.fusion.tracing.memory import Writes
from emospike.snn.fusion.tracing.reachability import ReachableState, is_stock_method
from emospike.snn.fusion.tracing.step import (
    InitializationError,
    UserCodeError,
    describe_connection,
    describe_layer,
    trace_step,
)

# Enough for learning and testing at a few batch sizes.
MAX_KERNELS = 16
# The most calls that run on the step loop before a network that keeps failing is traced again.
MAX_RETRY_INTERVAL = 256
# The attributes that the step loop itself reads, and those that lead to a connection's parts.
_STEP_NAMES = (
    "forward", "compute", "update", "source", "target", "s", "v", "shape", "n", "batch_size", "update_rule", "pipeline",
    "learning_rule",
)  # fmt: skip


@dataclass(eq=False)
class Compiled:
    """A kernel, or the `error` that says why there is none. `call` holds the arguments that `bindings` read.

    With `needs_warm_up`, the next step initialises state, so it must run on the step loop. `kernel` then only shows
    what later steps compile to.
    """

    call: Call
    bindings: KernelBindings
    reachable: ReachableState
    kernel: Kernel | None = None
    error: FusionError | None = None
    layer_indices: dict[str, int] | None = None
    needs_warm_up: bool = False
    is_verified: bool = False


class Kernels:
    """A network's compiled kernels. A copy or a pickle of it starts empty."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.warned = set[str]()
        self.run_count = 0
        self._entries: list[Compiled] = []
        # For each task whose last traces failed: that result, how often it has recurred, and the calls left to skip.
        self._failures: dict[Task, tuple[Compiled, int, int]] = {}

    def __reduce__(self) -> Any:
        return Kernels, ()

    def find(self, network: Any, call: Call) -> Compiled:
        """Return what is compiled for `call`, loaded with its arguments. The caller holds `lock`."""
        for compiled in self._entries:
            if compiled.call.task == call.task:
                compiled.call.load(call)
                if compiled.bindings.guards.hold():
                    if compiled is not self._entries[0]:
                        self._entries.remove(compiled)
                        self._entries.insert(0, compiled)
                    return compiled
                compiled.call.unload()
        # A step counter, say, fails its guard at every call, and tracing takes longer than a short run.
        failure, failure_count, skip_count = self._failures.pop(call.task, (None, 0, 0))
        if failure and skip_count and not network.strict:
            self._failures[call.task] = failure, failure_count, skip_count - 1
            return failure
        compiled = compile_network(network, call)
        if compiled.error:
            failure_count = failure_count + 1 if failure and str(failure.error) == str(compiled.error) else 0
            self._failures[call.task] = compiled, failure_count, min(2**failure_count - 1, MAX_RETRY_INTERVAL)
        self._entries = [compiled, *self._entries[: MAX_KERNELS - 1]]
        return compiled


def get_network_device(network: Network) -> torch.device:
    return next((layer.s.device for layer in network.layers.values()), torch.device("cpu"))


def compile_network(network: Any, call: Call, may_warm_up: bool = True) -> Compiled:
    bindings = KernelBindings(get_network_device(network))
    names = _STEP_NAMES if call.task.kind == "run" else (*_STEP_NAMES, "reset_state_variables")
    compiled = Compiled(call.copy(), bindings, ReachableState(bindings.guards, names))
    try:
        plan = _create_plan(network, compiled)
    except InitializationError as error:
        compiled.error = error
        if may_warm_up:
            _look_ahead(network, compiled)
    except FusionError as error:
        compiled.error = error
    else:
        compiled.kernel = _create_kernel(network, plan, bindings)
    if compiled.error:  # its frames hold the whole trace
        compiled.error = type(compiled.error)(str(compiled.error))
    return compiled


def _look_ahead(network: Any, compiled: Compiled) -> None:
    """Find out on copies whether the steps after the first one compile."""
    device = compiled.bindings.device
    with (
        use_scratch_state(network, compiled.reachable),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
    ):
        try:
            warm_up(network, compiled.call, key=0)
        except StepLoopError as error:
            compiled.error = UserCodeError(str(error))
            return
        later = compile_network(network, compiled.call, may_warm_up=False)
    compiled.kernel, compiled.error = later.kernel, later.error
    compiled.needs_warm_up = later.kernel is not None


def _create_plan(network: Any, compiled: Compiled) -> Plan:
    call, bindings, reachable = compiled.call, compiled.bindings, compiled.reachable
    _guard_network(bindings.guards, network)
    if bindings.device.type not in ("cpu", "cuda"):
        raise FusionError(f"the device {bindings.device}, for which there are no kernels")
    is_stock_loop = getattr(Network.run, "__code__", None) and Network.run.__code__.co_qualname == "Network.run"
    if not is_stock_loop or not is_stock_method(network, "_get_inputs", "Network._get_inputs"):
        raise FusionError("the network: `_get_inputs` or `Network.run` is replaced")
    if len(set(network.layers.values())) + len(set(network.connections.values())) < len(network.layers) + len(
        network.connections
    ):
        raise FusionError("the network: it has one layer or connection under two names")
    for connection in network.connections.values():
        if vars(connection).get("_fold_cache"):  # the next step would otherwise read it, and no later one
            connection._fold_cache = None
    parts = [(layer, describe_layer(network, name), name) for name, layer in network.layers.items()]
    parts += [(each, describe_connection(network, key), "_to_".join(key)) for key, each in network.connections.items()]
    reachable.add_parts(parts)
    options = reachable.add_options(call.options)
    trace = trace_step(network, call, reachable, options, _list_known_writes(network, compiled), bindings.guards)
    context = Context(network, call, trace, bindings)
    plan = lower_trace(context)
    bind_monitors(network, call, plan, bindings)
    compiled.layer_indices = {name: plan.layers.index(x) for name, x in context.layers.items() if x in plan.layers}
    return plan


def _guard_network(guards: Guards, network: Any) -> None:
    attributes = vars(network)

    def list_parts() -> tuple[Any, ...]:
        return (*attributes["layers"].items(), *attributes["connections"].items(), *attributes["monitors"].items())

    guards.add_check(list_parts)
    guards.add_attribute(Network, "run")
    for name in ("_get_inputs", "backend", "batch_size", "dt", "learning"):
        guards.add_attribute(network, name)
    guard_monitors(guards, network)
    for connection in network.connections.values():
        normalization.guard_normalization(guards, connection)


def _list_known_writes(network: Any, compiled: Compiled) -> Writes:
    """Spikes always count as state, and so do weights that a kernel may normalise."""
    slots = {(id(slot.namespace.part), slot.key): slot for slot in compiled.reachable.tensor_slots}
    writes = Writes(rebound={slots[id(layer), "s"] for layer in network.layers.values() if (id(layer), "s") in slots})
    if compiled.call.task.kind != "count":
        for found in filter(None, map(normalization.find_normalization, network.connections.values())):
            slot = slots.get((id(found.owner), found.attribute))
            if slot and slot.get().dtype == torch.float32 and not slot.get().is_sparse:
                writes.modified.add(slot)
    return writes


def _create_kernel(network: Any, plan: Plan, bindings: KernelBindings) -> Kernel:
    if bindings.device.type == "cuda" or network.backend == "interpreter":
        from emospike.kernels.gpu.kernel import GpuKernel  # Triton is slow to import, and missing on some platforms

        return GpuKernel(plan, bindings.scalars, bindings.device)
    return CpuKernel(plan, bindings.scalars)
