"""Detect data races in Triton kernels under the interpreter, which runs programs in turn and ignores barriers."""

import numpy as np
from triton.runtime import interpreter


class HazardError(AssertionError):
    pass


class HazardChecker:
    """Raises `HazardError` for two accesses to one address, at least one a write, that nothing orders.

    Within a program, a barrier orders them. So does storing through the very pointers that were loaded, since the
    thread that stores an element is one that loaded it. Between programs, only a launch boundary does. Atomic
    operations don't conflict with each other.
    """

    def __init__(self, monkeypatch):
        self._program = 0
        self.begin_launch()
        builder = interpreter.interpreter_builder
        observers = {
            "set_grid_dim": lambda *_: self.begin_launch(),
            "set_grid_idx": lambda *_: self._begin_program(),
            "create_barrier": self._pass_barrier,
            "create_masked_load": lambda pointers, mask, *_: self._access("read", pointers, mask),
            "create_masked_store": lambda pointers, values, mask, *_: self._access("write", pointers, mask),
            "create_atomic_rmw": lambda operation, pointers, values, mask, *_: self._access("atomic", pointers, mask),
        }
        for name, observer in observers.items():
            monkeypatch.setattr(builder, name, _observe(getattr(builder, name), observer))

    def begin_launch(self):
        # For each kind of access: the program that made it at each address, or None if several did.
        self._programs = {"read": {}, "write": {}, "atomic": {}}

    def _begin_program(self):
        self._program += 1
        self._pass_barrier()

    def _pass_barrier(self):
        # For each kind of access since the last barrier: its pointers at each address, or None if there were several.
        self._pointers = {"read": {}, "write": {}, "atomic": {}}

    def _access(self, kind, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)].tolist()
        if kind == "write" and len(set(addresses)) < len(addresses):
            raise HazardError("one store writes an address twice")
        for other_kind in self._programs:
            if other_kind == kind != "write":
                continue
            programs, earlier_pointers = self._programs[other_kind], self._pointers[other_kind]
            if any(programs[address] != self._program for address in programs.keys() & addresses):
                raise HazardError(f"{kind} in program {self._program} races with another program's {other_kind}")
            for address in earlier_pointers.keys() & addresses:
                if other_kind != "read" or earlier_pointers[address] is not pointers:
                    raise HazardError(f"{kind} follows {other_kind} without a barrier, in program {self._program}")
        programs, earlier_pointers = self._programs[kind], self._pointers[kind]
        for address in addresses:
            if programs.setdefault(address, self._program) != self._program:
                programs[address] = None
            if earlier_pointers.setdefault(address, pointers) is not pointers:
                earlier_pointers[address] = None


def _observe(method, observer):
    def observed(*arguments):
        observer(*arguments)
        return method(*arguments)

    return observed
