"""The programs that launch one kind of call directly. Between them they serve all its sizes."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from jattn._backends import dispatch
from jattn._launches import building
from jattn._launches.building import Building
from jattn._launches.launch_list import NeedsXla
from jattn._launches.machine_code import UnknownForm
from jattn._launches.program import Program
from pallas_kernels.core import primitive, sizes
from pallas_kernels.core.target import Target
from torch_bridge._routes import direct, store
from torch_bridge._routes.route import Route, Traced, require_not_capturing
from torch_bridge._tensors import dlpack
from torch_bridge._tensors.context import keeping_context

_WITHOUT_SYMBOLS = "bucketing=False to torch_bridge.configure"


@dataclass
class Served:
    """The sizes that `fits` accepts. They need XLA if there is neither a program nor, once that is loaded, a route."""

    fits: Callable[..., bool | None]
    program: Program | Building | None
    name: str = ""  # in the store
    route: Route | None = None

    @classmethod
    def by(cls, program: Program, source: Program | Building) -> "Served":
        return cls(sizes.function_of(program.symbols, program.lines), source, store.name_of(program))


class Programs:
    """`trace` takes a call's sizes, as ints or as symbols that are at least `least`.

    A `description` says all else about the call. Without one, nothing is stored.
    """

    def __init__(
        self, trace: Callable[..., Traced], least: Sequence[int], device: torch.device, description: str | None
    ) -> None:
        self._trace = trace
        self._least = least
        self._device = device
        self._description = description and f"{description} {_target(device)!r}"
        self._served: list[Served] = []
        self._changing = threading.RLock()
        self._loaded: list[Route] = []  # the last to have served comes first

    def __call__(self, given: tuple[int, ...], operands: Sequence[Tensor], offered: Any) -> list[Tensor] | None:
        """Is a `Route`. It returns None, and does nothing, if those sizes need XLA."""
        loaded = self._loaded
        for route in loaded:
            if (results := route(given, operands, offered)) is not None:
                if route is not loaded[0]:
                    self._loaded = [route, *(other for other in loaded if other is not route)]
                return results
        own = self.route(given)
        return own and own(given, operands, offered)

    def route(self, given: tuple[int, ...]) -> Route | None:
        return self.load(self.cover(given))

    def find(self, given: Sequence[int]) -> Served | None:
        return next((served for served in self._served if served.fits(*given)), None)

    def cover(self, given: Sequence[int]) -> Served:
        """Finds a program for the sizes, or starts to build one."""
        with self._changing:
            if self.find(given) is None and self._description is not None:
                for program in store.load(self._description, {served.name for served in self._served}):
                    self._served.append(Served.by(program, program))
            if (served := self.find(given)) is None:
                require_not_capturing(self._device)
                self._served.append(served := self._start(given))
            return served

    def load(self, served: Served) -> Route | None:
        """Waits for the program's machine code, and puts it on the device."""
        with self._changing:
            if isinstance(served.program, Building):
                served.program = self._finish(served)
            if served.program is not None:
                require_not_capturing(self._device)
                served.route = direct.load(served.program, self._device)
                served.program = None
            if served.route is not None and served.route not in self._loaded:
                self._loaded = [served.route, *self._loaded]
            return served.route

    @keeping_context
    def _start(self, given: Sequence[int]) -> Served:
        """A mistake in the call is raised from a trace on plain ints, whose messages the caller can follow."""
        try:
            return self._start_on(given, lambda symbol: symbol)
        except Exception as error:
            if not given:
                raise
            cause = repr(error)
        served = self._start_on(given, sizes.fixed)
        dispatch.warn_of_fallback(f"torch_bridge compiles this call for each size: {cause}", _WITHOUT_SYMBOLS)
        return served

    def _start_on(self, given: Sequence[int], convert: Callable[[sizes.Size], Any]) -> Served:
        scope = sizes.Scope()
        symbols = [convert(scope.symbol(*pair)) for pair in zip(given, self._least, strict=True)]
        try:
            with primitive.tracing_quickly():
                started = _start_building(self._trace(*symbols), scope, self._device)
        except (NeedsXla, sizes.NeedsConstants, UnknownForm) as error:
            _warn_if_unknown(error)
            return Served(sizes.function_of(scope.symbols, scope.lines()), None)
        return Served.by(started.program, started)

    def _finish(self, served: Served) -> Program | None:
        assert isinstance(served.program, Building)
        try:
            program = served.program.finish()
        except UnknownForm as error:
            _warn_if_unknown(error)
            return None
        except Exception:
            self._served.remove(served)  # the next call tries again
            raise
        if self._description is not None:
            store.save(self._description, program)
        return program


def _start_building(traced: Traced, scope: sizes.Scope, device: torch.device) -> Building:
    bases = [operand.base_type for operand in traced.operands]
    leads = [operand.lead for operand in traced.operands]
    with traced.settings():
        return building.start(traced.on_bases(), bases, traced.updates, leads, scope, dlpack.side_of(device).jax_device)


def _warn_if_unknown(error: Exception) -> None:
    if isinstance(error, UnknownForm):
        cause = f"torch_bridge cannot launch kernels directly, and uses DLPack, which is slower: {error}"
        dispatch.warn_of_fallback(cause, "direct_launch=False to torch_bridge.configure")


def _target(device: torch.device) -> Target:
    """Asks torch, since JAX need not start for a program that is stored."""
    card = torch.cuda.get_device_properties(device)
    capability = f"{card.major}.{card.minor}"
    own = SimpleNamespace(device_kind=card.name, compute_capability=capability, core_count=card.multi_processor_count)
    return Target.of("cuda", [own])
