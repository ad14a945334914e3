"""Routes a call: straight to the runtime if it can go there, else through autograd or PyTorch's dispatcher."""

import re
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_tracing,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
    is_grad_enabled,
)
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from opforge._autograd import Results, Steps, Tracked, Transformed, last_inputs, saving, without_saving
from opforge._native import Declaration, Unreadable
from opforge._parameters import Parameters

_LIBRARY = torch.library.Library("opforge", "FRAGMENT")
_OPERATORS: dict[str, "Operator"] = {}
_REGISTERING = threading.Lock()
_PLAIN = (Tensor, torch.nn.Parameter)
# A subclass of the user's may have a rule for the op's own operator, which a call that saves values bypasses.
_SAVING = (*_PLAIN, FakeTensor, FunctionalTensor)


def operator_of(declaration: Declaration) -> "Operator":
    """Equal declarations share one operator, and so their plans."""
    with _REGISTERING:
        if declaration.fingerprint not in _OPERATORS:
            _OPERATORS[declaration.fingerprint] = Operator(declaration)
        return _OPERATORS[declaration.fingerprint]


class Operator:
    """An op and its gradients of every order, on operands.

    It is two operators of PyTorch's. Both are registered at once and named by the declaration's content, since a
    compiled graph from the disk cache refers to them by name without tracing anything.
    """

    def __init__(self, declaration: Declaration) -> None:
        self.declaration = declaration
        self.parameters = Parameters(declaration)
        self._count = len(self.parameters.all)
        self._tensor_places = [parameter.place for parameter in self.parameters.tensors]
        self._single = declaration.output_count == 1
        name = f"{_ascii(declaration.name)}_{declaration.fingerprint}"
        # A suffix keeps the names clear of each other, and of the keywords of schemas.
        formals = [f"{one.schema_type()} {_ascii(one.name)}_{one.place}" for one in self.parameters.all]
        first_type = self.parameters.first_type
        self._settings = [one.default for one in self.parameters.all[first_type:]]
        with_defaults = formals[:first_type] + [f"{a}={b}" for a, b in zip(formals[first_type:], self._settings)]
        results = ", ".join(["Tensor"] * declaration.output_count)
        self.forward = self._register(name, f"({', '.join(with_defaults)}) -> ({results})", self._as_forward)
        if not self.parameters.written:
            schema = f"({', '.join(formals)}, Tensor[] cotangents, int[] steps) -> Tensor[]"
            self.gradient = self._register(f"{name}_gradient", schema, self._as_gradient)

    def call(self, steps: Steps, operands: Sequence[Any]) -> Results:
        if is_dynamo_compiling():
            return self._dispatch(steps, operands)
        if self.parameters.written:
            return self._call_in_place(operands)
        if _are_functorch_transforms_active():
            return Transformed.apply(self, self.call, steps, *operands)
        if _len_torch_dispatch_stack() or _is_tracing() or forward_ad._current_level >= 0:
            return self._checked_dispatch(steps, operands)
        if _len_torch_function_stack() and torch._C._is_torch_function_mode_enabled():
            return self._call_in_modes(steps, operands)
        tracked = False
        for place in self._tensor_places if not steps else self.parameters.tensor_places(operands):
            tensor = operands[place]
            if tensor is not None:
                if type(tensor) not in _PLAIN or tensor.is_neg():
                    return self._checked_dispatch(steps, operands)
                tracked = tracked or tensor.requires_grad
        if tracked and is_grad_enabled():
            return Tracked.apply(self, self._run, steps, *operands)
        return self._run(steps, operands)

    def _call_in_place(self, operands: Sequence[Any]) -> Results:
        tensors = [operands[place] for place in self.parameters.tensor_places(operands)]
        if (_len_torch_dispatch_stack() or _len_torch_function_stack() or _is_tracing()
                or _are_functorch_transforms_active()
                or any(type(tensor) not in _PLAIN or tensor.is_neg() for tensor in tensors)):
            return self._checked_dispatch((), operands)
        self._note_writes(operands)
        return self._run((), operands)

    def _note_writes(self, operands: Sequence[Any]) -> None:
        """Refuses a call that autograd would have to follow, and lets it notice what a graph has lost."""
        written = self.parameters.written
        for parameter in self.parameters.tensors:
            tensor = operands[parameter.place]
            if tensor is not None and (tensor.requires_grad and is_grad_enabled() or forward_ad._current_level >= 0
                                       and forward_ad.unpack_dual(tensor).tangent is not None):
                raise ValueError(f"{parameter.subject} needs a gradient, but `{written[0].name}` is `&mut`, so this op "
                                 "has none; call it under `torch.no_grad()`")
        torch.autograd.graph.increment_version([operands[parameter.place] for parameter in written])

    def saved_for(self, operands: Sequence[Any], needed: Sequence[bool]) -> tuple[Steps, Sequence[int]]:
        """The step that saves values for the gradients of the `needed` operands, and their places among its results."""
        places = self.parameters.tensor_places(operands)
        steps = saving([at for at, place in enumerate(places) if needed[place]])
        for place in places:
            tensor = operands[place]
            if type(tensor) not in _SAVING or tensor.is_nested:
                return steps, ()
        return steps, self.declaration.saved_places(operands, steps)

    def _call_in_modes(self, steps: Steps, operands: Sequence[Any]) -> Results:
        """The default device is a mode too, but has nothing to say about a call that is bound."""
        tensors = [operands[place] for place in self.parameters.tensor_places(operands)]
        if (all(type(mode) is DeviceContext for mode in _get_current_function_mode_stack())
                and all(type(tensor) in _PLAIN for tensor in tensors)):
            with torch._C.DisableTorchFunction():
                return self.call(steps, operands)
        return self._checked_dispatch(steps, operands)

    def _run(self, steps: Steps, operands: Sequence[Any]) -> Results:
        try:
            return self.declaration.run(operands, steps)
        except Unreadable:
            pass
        return self._checked_dispatch(steps, operands)

    def _checked_dispatch(self, steps: Steps, operands: Sequence[Any]) -> Results:
        for parameter in self.parameters.tensors:
            tensor = operands[parameter.place]
            if isinstance(tensor, Tensor) and (tensor.is_nested or tensor.layout != torch.strided):
                kind = "nested" if tensor.is_nested else tensor.layout
                raise TypeError(f"{parameter.subject} is a {kind} tensor, but ops take only dense, strided ones")
        return self._dispatch(steps, operands)

    def _dispatch(self, steps: Steps, operands: Sequence[Any]) -> Results:
        if steps:
            return tuple(self.gradient(*operands[:self._count], list(operands[self._count:]), list(steps)))
        results = self.forward(*operands)
        return (results,) if self._single else results or ()

    def _register(self, name: str, schema: str, adapt: Any) -> Any:
        _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
        _LIBRARY.impl(name, partial(adapt, self._compute), "CompositeExplicitAutograd")
        _LIBRARY.impl(name, partial(adapt, self._track), "Autograd")
        torch.library.register_fake(f"opforge::{name}", partial(adapt, self._fake), lib=_LIBRARY)
        return getattr(torch.ops.opforge, name).default

    def _as_forward(self, kernel: Any, *args: Any) -> Any:
        # The dispatcher leaves off the last arguments where they equal their defaults.
        results = kernel((), (*args, *self._settings[len(args) - self.parameters.first_type:]))
        return results[0] if self._single else results or None

    def _as_gradient(self, kernel: Any, *args: Any) -> Any:
        *operands, cotangents, steps = args
        return list(kernel(tuple(steps), (*operands, *cotangents)))

    def _compute(self, steps: Steps, operands: Sequence[Any]) -> Results:
        device = operands[self.parameters.device]
        if device is not None and device.type == "meta":
            return self._fake(steps, operands)
        return self.declaration.run(operands, steps)

    def _track(self, steps: Steps, operands: Sequence[Any]) -> Results:
        if self.parameters.written:
            self._note_writes(operands)
        elif forward_ad._current_level >= 0 or is_grad_enabled() and torch._C._any_requires_grad(*operands):
            return Tracked.apply(self, self._below_autograd, steps, *operands)
        return self._below_autograd(steps, operands)

    def _below_autograd(self, steps: Steps, operands: Sequence[Any]) -> Results:
        with torch._C._AutoDispatchBelowAutograd():
            return self._dispatch(steps, operands)

    def _fake(self, steps: Steps, operands: Sequence[Any]) -> Results:
        tensors = [operands[place] for place in self.parameters.tensor_places(operands)]
        if without_saving(steps):
            return tuple(tensors[place].new_empty(tensors[place].shape) for place in last_inputs(steps))
        device = self._device_of(operands)
        types = self.declaration.result_types(operands, steps)
        return tuple(torch.empty(shape, dtype=dtype, device=device) for dtype, shape in types)

    def _device_of(self, operands: Sequence[Any]) -> Any:
        first, device = "device", operands[self.parameters.device]
        for parameter in self.parameters.tensors:
            tensor = operands[parameter.place]
            if tensor is not None and device is None:
                first, device = parameter.name, tensor.device
            elif tensor is not None and tensor.device != device:
                raise ValueError(f"{parameter.subject} is on {tensor.device}, but `{first}` is on {device}")
        return device or "cpu"


def _ascii(name: str) -> str:
    return re.sub(r"\W", "_", name, flags=re.ASCII)
