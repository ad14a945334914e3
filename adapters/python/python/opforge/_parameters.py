"""From a call's Python arguments to its operands. `torch.compile` traces all of this."""

import inspect
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opforge._native import Declaration

# For each kind of parameter: its type in Python, its type in an operator's schema, and its name in a message.
KINDS: dict[str, tuple[type, str, str]] = {
    "tensor": (Tensor, "Tensor", "a tensor"),
    "int": (int, "SymInt", "an int"),
    "float": (float, "float", "a float"),
    "bool": (bool, "bool", "a bool"),
    "variant": (str, "str", "a variant's name"),
    "dtype": (torch.dtype, "ScalarType", "a torch.dtype"),
    "device": (torch.device, "Device", "a device"),
}


class Parameter:
    def __init__(self, op: str, place: int, name: str, kind: str, optional: bool = True, keyword_only: bool = True,
                 default: Any = None, length: int | None = None, variants: tuple[str, ...] = (),
                 element: int | torch.dtype | None = None, mutable: bool = False) -> None:
        """A tensor's `element` is a dtype, or the place of a type parameter."""
        self.place, self.name, self.kind, self.optional = place, name, kind, optional
        self.keyword_only, self.default, self.length = keyword_only, default, length
        self.variants, self.element, self.mutable = variants, element, mutable
        self.subject = f"{op}: `{name}`"
        self.required = default is None and not optional
        # A value of exactly this type needs no `convert`.
        self.usual = KINDS[kind][0] if length is None and kind not in ("variant", "device") else None

    def convert(self, value: Any) -> Any:
        if value is None and self.optional:
            return None
        if self.length is None:
            return self._convert_item(value)
        if not isinstance(value, (tuple, list)):
            raise TypeError(f"{self.subject} must be a tuple of {self.length}, not {type(value).__name__}")
        if len(value) != self.length:
            raise ValueError(f"{self.subject} must have {self.length} items, not {len(value)}")
        return [self._convert_item(item) for item in value]

    def _convert_item(self, value: Any) -> Any:
        kind = self.kind
        if kind == "tensor":
            if isinstance(value, (Tensor, torch.fx.Proxy)):
                return value
        elif kind == "variant" and isinstance(value, str):
            if value not in self.variants:
                raise ValueError(f"{self.subject} must be one of {', '.join(self.variants)}, not {value!r}")
            return value
        elif kind == "device" and isinstance(value, (str, int, torch.device)):
            try:
                return torch.empty(0, device=value).device
            except (RuntimeError, AssertionError) as error:
                raise ValueError(f"{self.subject} cannot be {value!r}: {error}") from None
        elif type(value) is KINDS[kind][0]:
            return value
        elif kind in ("int", "float") and not isinstance(value, bool):
            if isinstance(value, (torch.SymInt, torch.fx.Proxy)) or kind == "float" and type(value) is torch.SymFloat:
                return value
            if isinstance(value, numbers.Integral if kind == "int" else numbers.Real):
                try:
                    return KINDS[kind][0](value)
                except OverflowError:
                    raise ValueError(f"{self.subject} is too large for a float") from None
        verb = "must be" if self.length is None else "must have items that are each"
        raise TypeError(f"{self.subject} {verb} {KINDS[kind][2]}, not {type(value).__name__}")

    def schema_type(self) -> str:
        if self.mutable:
            return f"Tensor(a{self.place}!)"
        return KINDS[self.kind][1] + "[]" * (self.length is not None) + "?" * self.optional

    def annotation(self) -> str:
        item = {"tensor": "Tensor", "dtype": "torch.dtype", "device": "torch.device | str | int",
                "variant": f"Literal{list(self.variants)}"}.get(self.kind, self.kind)
        whole = item if self.length is None else f"tuple[{', '.join([item] * self.length)}]"
        return whole + " | None" * self.optional


class Parameters:
    """An op's own parameters, then its type parameters, `device` and `allow_tf32`."""

    def __init__(self, declaration: Declaration) -> None:
        self.op = declaration.name
        entries = [
            *declaration.parameters,
            *({"name": name, "kind": "dtype"} for name in declaration.type_names),
            {"name": "device", "kind": "device"},
            {"name": "allow_tf32", "kind": "bool", "optional": False, "default": False},
        ]
        self.all = [Parameter(self.op, place, **entry) for place, entry in enumerate(entries)]
        self.first_type = len(declaration.parameters)
        self.device = len(entries) - 2
        self.tensors = [parameter for parameter in self.all if parameter.kind == "tensor"]
        self.written = [parameter for parameter in self.tensors if parameter.mutable]
        self._positional = [parameter for parameter in self.all if not parameter.keyword_only]
        self._required = [parameter for parameter in self.all if parameter.required]
        # The op's own names win over the two that every op has.
        self._named = {parameter.name: parameter for parameter in reversed(self.all)}
        self._defaults = [parameter.default for parameter in self.all]
        self._may_lack_tensors = all(parameter.optional for parameter in self.tensors)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        operands = list(self._defaults)
        count = len(args)
        if count > len(self._positional):
            names = ", ".join([parameter.name for parameter in self._positional]) or "none"
            raise TypeError(f"{self.op}: {count} arguments are given by position, but it takes only these so: {names}")
        for parameter, value in zip(self._positional, args):
            operands[parameter.place] = value if type(value) is parameter.usual else parameter.convert(value)
        for name, value in kwargs.items():
            if name not in self._named:
                known = ", ".join([parameter.name for parameter in self.all])
                raise TypeError(f"{self.op}: there is no parameter `{name}`; there are: {known}")
            parameter = self._named[name]
            if count and not parameter.keyword_only and parameter.place <= self._positional[count - 1].place:
                raise TypeError(f"{parameter.subject} is given twice")
            operands[parameter.place] = value if type(value) is parameter.usual else parameter.convert(value)
        for parameter in self._required:
            if operands[parameter.place] is None:
                raise TypeError(f"{parameter.subject} is missing")
        if self._may_lack_tensors and operands[self.device] is None and not self.tensor_places(operands):
            operands[self.device] = torch.empty(0).device
        # A cast would leave the write to a copy.
        if torch._C._is_any_autocast_enabled() and not self.written:
            self._promote(operands)
        return operands

    def tensor_places(self, operands: Sequence[Any]) -> list[int]:
        """The places among the operands of the call's tensors, cotangents included."""
        given = [parameter.place for parameter in self.tensors if operands[parameter.place] is not None]
        return [*given, *range(len(self.all), len(operands))]

    def _promote(self, operands: list[Any]) -> None:
        """Autocast's rule for an op that may not lose precision: tensors that share a type take the widest."""
        eligible = [(parameter, operands[parameter.place]) for parameter in self.tensors
                    if _is_autocast(operands[parameter.place])]
        for parameter, tensor in eligible:
            dtype = parameter.element
            if isinstance(dtype, int):
                dtype = operands[self.first_type + dtype]
            if dtype is None:
                peers = [peer for other, peer in eligible if other.element == parameter.element]
                dtype = tensor.dtype if all(peer.dtype == tensor.dtype for peer in peers) else torch.float32
            if dtype.is_floating_point:
                operands[parameter.place] = tensor.to(dtype)

    def signature(self, output_count: int) -> inspect.Signature:
        """It leaves out the types and the device where a tensor always tells them."""
        told = {self.first_type + one.element for one in self.tensors if one.required and isinstance(one.element, int)}
        told |= set() if self._may_lack_tensors else {self.device}
        shown: list[inspect.Parameter] = []
        for parameter in [*self._positional, *(parameter for parameter in self.all if parameter.keyword_only)]:
            if parameter.place in told or self._named[parameter.name] is not parameter:
                continue
            later = [] if parameter.keyword_only else self._positional[len(shown):]
            has_default = not any(other.required for other in [parameter, *later])
            kind = inspect.Parameter.KEYWORD_ONLY if parameter.keyword_only else inspect.Parameter.POSITIONAL_OR_KEYWORD
            shown.append(_Shown(parameter, kind, parameter.default if has_default else inspect.Parameter.empty))
        results = {0: "None", 1: "Tensor"}.get(output_count, f"tuple[{', '.join(['Tensor'] * output_count)}]")
        return inspect.Signature(shown, return_annotation=_Unquoted(results))


def _is_autocast(tensor: Any) -> bool:
    return (isinstance(tensor, Tensor) and tensor.dtype in (torch.float16, torch.bfloat16, torch.float32)
            and (tensor.is_cuda or tensor.is_cpu) and torch.is_autocast_enabled(tensor.device.type))


class _Unquoted(str):
    __repr__ = str.__str__


class _Shown(inspect.Parameter):
    """Unlike its base, it may be named by a keyword of Python's, such as `from`."""

    def __init__(self, parameter: Parameter, kind: Any, default: Any) -> None:
        super().__init__("_", kind, default=default, annotation=_Unquoted(parameter.annotation()))
        self._name = parameter.name
