"""`fuse`, `unfuse`, and the `Network` whose `run` is one kernel."""

import inspect
import warnings
from collections.abc import Sequence
from functools import cache, wraps
from pathlib import Path
from typing import Any

import torch
from bindsnet.network import Network

from emospike.errors import EmospikeError, FusionError, FusionWarning
from emospike.kernels.spec import Presentation
from emospike.snn.fusion.calls import Call, create_run_call
from emospike.snn.fusion.compiled import Compiled, Kernels
from emospike.snn.fusion.monitors import restore_monitor
from emospike.snn.fusion.presentation import count_sample_spikes, get_input_layers, learn_samples
from emospike.snn.fusion.step_loop import warm_up
from emospike.snn.fusion.tracing.step import UserCodeError
from emospike.snn.fusion.tracing.substitutions import override_attributes
from emospike.snn.fusion.verification.verifier import verify_kernel

_RUN_BYPASSED_REASON = "the network: its own `run` doesn't call `super().run`"


class FusedNetwork(Network):
    """A `Network` whose `run` is a compiled kernel, with the same effect on layers, weights and monitors.

    A network that cannot be compiled falls back to BindsNET's step loop with a warning, or raises an error if `strict`.
    `backend` may be `"reference"`, for the step loop, or `"interpreter"`, for the GPU kernels under TRITON_INTERPRET=1.
    """

    backend = "auto"
    strict = False
    batch_size: int

    @property
    def _kernels(self) -> Kernels:
        return self.__dict__.get("_kept_kernels") or self.__dict__.setdefault("_kept_kernels", Kernels())

    def run(self, inputs: dict[str, torch.Tensor], time: float, one_step: bool = False, **options: Any) -> None:
        """Simulate `time` ms of `inputs`. The arguments are those of BindsNET's `Network.run`."""
        step_count = int(time / self.dt)
        kernels = self._kernels
        with kernels.lock:
            kernels.run_count += 1
            if type(inputs) is not dict or step_count <= 0 or not self.layers:
                return super().run(inputs, time, one_step, **options)
            inputs = self._prepare_inputs(inputs, step_count)
            if self.backend == "reference":
                return super().run(inputs, time, one_step, **options)
            if self.reward_fn is not None:
                options["reward"] = self.reward_fn.compute(**options)
            try:
                call = create_run_call(self, inputs, step_count, one_step, options)
            except FusionError as error:
                self._fall_back(error)
                return self._run_step_loop(inputs, step_count, one_step=one_step, **options)
            compiled = kernels.find(self, call)
            if compiled.needs_warm_up:
                return self._run_with_warm_up(compiled, call)
            if not self._run_kernel(compiled):
                self._run_step_loop(inputs, step_count, one_step=one_step, **options)

    def count_spikes(
        self, rates: Any, presentation: Presentation | None = None, seed: int = 0, layers: Sequence[str] = ()
    ) -> Any:
        """Present each sample of `rates`, in Hz, to the network at rest, and return its spike counts without learning.

        `layers` defaults to all but the input and the inhibitory `Ai`. The counts are (samples, *layer shape) for one
        layer; those of several are flattened and concatenated. They are a tensor if `rates` is one, and otherwise an
        array. All samples get the same random numbers, so a sample's counts do not depend on the rest of the batch.
        """
        return count_sample_spikes(self, rates, presentation or Presentation(), seed, layers)

    def learn(
        self, rates: Any, presentation: Presentation | None = None, seed: int = 0, shown: int = 0, **options: Any
    ) -> Any:
        """Learn from each sample of `rates`, in Hz, and return the total spike count of each one's last presentation.

        The samples are presented in order, each to the network at rest. `shown` is the number of samples in earlier
        calls, so that several calls give the same result as a single one. `options` are passed to `run`.
        """
        return learn_samples(self, rates, presentation or Presentation(), seed, shown, options)

    def kernel_source(self, **options: Any) -> str:
        """Return the source code that `run` would execute with these `options`, given spikes for the input layers."""
        compiled = self._compile_example(options)
        if compiled.kernel is None:
            raise FusionError(f"can't fuse {compiled.error}")
        return compiled.kernel.source

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A class that `fuse` created cannot be imported by name, so it is recreated from the original class.
        unfused_class = vars(type(self)).get("_unfused")
        if unfused_class is None:
            return super().__reduce_ex__(protocol)
        return _blank, (unfused_class,), self.__getstate__()

    def _prepare_inputs(self, inputs: dict[str, torch.Tensor], step_count: int) -> dict[str, torch.Tensor]:
        """Add a batch axis to `inputs` in place and adopt their batch size, as the step loop does."""
        for name, tensor in inputs.items():
            if tensor.ndim < 3:
                inputs[name] = tensor[None, None] if tensor.ndim == 1 else tensor[:, None]
        if inputs:
            batch_size = next(iter(inputs.values())).shape[1]
            if batch_size != self.batch_size:
                self._set_batch_size(batch_size)
        return inputs

    def _set_batch_size(self, batch_size: int) -> None:
        self.batch_size = batch_size
        for layer in self.layers.values():
            layer.set_batch_size(batch_size)
        for monitor in self.monitors.values():
            monitor.reset_state_variables()

    def _compile_example(self, options: dict[str, Any]) -> Compiled:
        """Compile for spikes into the input layers, and currents into any other layer that nothing is connected to."""
        targets = {target for _, target in self.connections}
        dtypes = {name: torch.float32 for name in self.layers if name not in targets}
        dtypes |= dict.fromkeys(get_input_layers(self), torch.bool)
        inputs = {
            name: self.layers[name].s.new_zeros(2, self.batch_size, *self.layers[name].shape, dtype=dtype)
            for name, dtype in dtypes.items()
        }
        with self._kernels.lock:
            call = create_run_call(self, inputs, 2, False, {"reward": 1.0} | options)
            compiled = self._kernels.find(self, call)
            compiled.call.unload()
        return compiled

    def _run_kernel(self, compiled: Compiled) -> bool:
        """Run the call that `compiled` is loaded with. Returns False if the step loop must run it instead."""
        try:
            if not compiled.is_verified:
                verify_kernel(self, compiled)
            if compiled.kernel is None:
                self._fall_back(compiled.error)
                return False
            arguments = compiled.bindings.create_arguments()
            if compiled.kernel.is_random:
                arguments["key"] = _draw_key()
            compiled.kernel.run(arguments, compiled.call.step_count, self.batch_size)
            compiled.bindings.finish(arguments)
            return True
        finally:
            compiled.call.unload()

    def _run_with_warm_up(self, compiled: Compiled, call: Call) -> None:
        """Run the first step of `call`, which initialises state, on the step loop, and the others as a kernel."""
        assert compiled.kernel
        compiled.call.unload()
        warm_up(self, call, _draw_key() if compiled.kernel.is_random else 0)
        if call.step_count > 1:
            call = call.select_steps(1, call.step_count)
            compiled = self._kernels.find(self, call)
            if compiled.needs_warm_up:
                compiled.call.unload()
                self._fall_back("the network: it initialises state in more than one step")
            if compiled.needs_warm_up or not self._run_kernel(compiled):
                inputs, options = call.get_run_arguments()
                self._run_step_loop(inputs, call.step_count, **options)

    def _run_step_loop(self, inputs: dict[str, torch.Tensor], step_count: int, **options: Any) -> None:
        with override_attributes(self, {"reward_fn": None}):  # `options` already has the computed reward
            super().run(inputs, (step_count + 0.5) * self.dt, **options)

    def _fall_back(self, reason: FusionError | str | None) -> None:
        """Raise an error if `strict`, and otherwise warn once for each `reason`."""
        if self.strict:
            raise FusionError(f"can't fuse {reason}") from None
        if str(reason) not in self._kernels.warned:
            self._kernels.warned.add(str(reason))
            message = f"Running on BindsNET's step loop because of {reason}"
            warnings.warn(message, FusionWarning, skip_file_prefixes=(str(Path(__file__).parent),))


def fuse(network: Any, strict: bool = False) -> Any:
    """Compile the `run` of `network`, and add `learn`, `count_spikes` and `kernel_source`. Returns the same object.

    With `strict`, a part that would need the step loop raises a `FusionError`, here or in a later `run`.
    """
    if not isinstance(network, Network):
        raise EmospikeError(f"fuse takes a bindsnet Network, not a {type(network).__name__}")
    if getattr(network, "fuses_itself", False):
        return network
    if "run" in vars(network):
        raise FusionError("can't fuse a network whose `run` is replaced on the object itself")
    if strict and not _may_call_base_run(type(network)):
        raise FusionError(f"can't fuse {_RUN_BYPASSED_REASON}")
    if not isinstance(network, FusedNetwork):
        network.__class__ = _get_fused_class(network.__class__)
    network.strict = strict
    # User code may raise only because the example lacks an input or an option, which the first `run` will supply.
    error = network._compile_example({}).error if strict and network.layers else None
    if error and not isinstance(error, UserCodeError):
        raise FusionError(f"can't fuse {error}")
    return network


def unfuse(network: Any) -> Any:
    """Undo `fuse`, so that the network runs, and a saved one opens, without emospike. Returns the same object."""
    if not isinstance(network, Network):
        raise EmospikeError(f"unfuse takes a bindsnet Network, not a {type(network).__name__}")
    if not isinstance(network, FusedNetwork):
        return network
    plain_class = Network if type(network) is FusedNetwork else vars(type(network)).get("_unfused")
    if plain_class is None:
        raise FusionError(f'a {type(network).__name__} is always fused; backend = "reference" runs the step loop')
    with network._kernels.lock:
        for monitor in network.monitors.values():
            restore_monitor(monitor)
        for name in ("_kept_kernels", "strict", "backend"):
            network.__dict__.pop(name, None)
        network.__class__ = plain_class
    return network


def _draw_key() -> int:
    return int(torch.randint(2**62, (), device="cpu"))


def _may_call_base_run(cls: type) -> bool:
    """Return whether `cls` has the stock `run`, or any method that names `super().run`."""
    subclasses = [base for base in cls.__mro__ if base not in FusedNetwork.__mro__ and "_unfused" not in vars(base)]
    if not any("run" in vars(base) for base in subclasses):
        return True
    members = [member for base in subclasses for member in vars(base).values()]
    methods = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
    return any({"super", "run"} <= set(method.__code__.co_names) for method in methods)


@cache
def _get_fused_class(unfused_class: Any) -> type:
    """Return a subclass of `unfused_class` that has `FusedNetwork` just before `Network` in its MRO.

    An overriding `run` is therefore still called, and its `super().run` is the kernel.
    """
    if unfused_class is Network:
        return FusedNetwork
    attributes = {"_unfused": unfused_class, "__module__": unfused_class.__module__}
    if unfused_class.run is not Network.run:

        @wraps(unfused_class.run)
        def run(self: Any, *args: Any, **kwargs: Any) -> Any:
            run_count = self._kernels.run_count
            result = unfused_class.run(self, *args, **kwargs)
            if self._kernels.run_count == run_count and self.backend != "reference":
                self._fall_back(_RUN_BYPASSED_REASON)
            return result

        attributes["run"] = run
    return type(unfused_class.__name__, (unfused_class, FusedNetwork), attributes)


def _blank(unfused_class: type) -> Any:
    """Create an uninitialised fused network. Pickles refer to this function by name, so it must not be renamed."""
    return object.__new__(_get_fused_class(unfused_class))
