"""The callable that users hold."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opforge._autograd import Steps, saving, step
from opforge._native import Declaration
from opforge._operator import operator_of

# How to find an op again: a function and its arguments.
Origin = Callable[["Op"], tuple[Callable[..., "Op"], tuple[Any, ...]]]


class Op:
    """An op, from `load`, `parse` or `opforge.ops`.

    Parameters go by position or by name, and the fields of an option struct by name. So do these:
    a type parameter, such as `T=torch.float16`; `device`, for a call with no tensor; and `allow_tf32`.
    """

    def __init__(self, declaration: Declaration, origin: Origin) -> None:
        self._operator = operator_of(declaration)
        self._parameters = self._operator.parameters
        self._single = declaration.output_count == 1
        self._path, self._origin = declaration.path, origin
        self.__name__ = self.__qualname__ = declaration.name
        self.__doc__ = f"{_prose(declaration.doc)}\n\n{declaration.signature}".strip()
        self.__signature__ = self._parameters.signature(declaration.output_count)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Gives a tensor, a tuple if the op has several outputs, or None if it has none."""
        results = self._operator.call((), self._parameters.bind(args, kwargs))
        return results[0] if self._single else results or None

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """Describes the GPU kernels of this call, and of its gradients if any tensor requires one. Nothing runs."""
        return "\nIts gradients: ".join(self._describe(self._parameters.bind(args, kwargs), as_source=False))

    def cuda_source(self, /, *args: Any, **kwargs: Any) -> str:
        """The CUDA C of the kernels that `explain` describes, for reading."""
        return "\n// Its gradients\n".join(self._describe(self._parameters.bind(args, kwargs), as_source=True))

    def stage(self, name: str, /, *args: Any, **kwargs: Any) -> Tensor:
        """The tensor that the op's body calls `name`, or a callee's as `callee::name`. It has no gradient."""
        return self._operator.declaration.run(self._readable(args, kwargs), (), name)[0]

    def profile(self, /, *args: Any, **kwargs: Any) -> str:
        """Runs what `explain` describes, and gives each kernel's measured time. A `&mut` parameter is copied first."""
        declaration, operands = self._operator.declaration, self._readable(args, kwargs)
        for parameter in self._parameters.written:
            operands[parameter.place] = operands[parameter.place].clone()
        passes = self._passes(operands, lambda steps: declaration.run(operands, steps))
        return "Its gradients: ".join(declaration.profile(*each) for each in passes)

    @property
    def operator(self) -> Any:
        """The op in `torch.ops`, which takes `operands`."""
        return self._operator.forward

    def operands(self, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """A call's arguments as `operator` takes them: all by position."""
        return tuple(self._parameters.bind(args, kwargs))

    def _describe(self, operands: list[Any], as_source: bool) -> list[str]:
        device = operands[self._parameters.device]
        if device is not None and device.type == "meta":
            operands[self._parameters.device] = None

        def results(steps: Steps) -> list[Tensor]:
            types = self._operator.declaration.result_types(operands, steps)
            return [torch.empty(shape, dtype=dtype, device="meta") for dtype, shape in types]

        return [self._operator.declaration.describe(*each, as_source) for each in self._passes(operands, results)]

    def _passes(self, operands: list[Any], results: Callable[[Steps], Sequence[Tensor]]) -> list[tuple[list[Any], Steps]]:
        """The call, and that of its gradients if any tensor requires one. Each output stands for its own cotangent."""
        declaration, places = self._operator.declaration, self._parameters.tensor_places(operands)
        wanted = [at for at, place in enumerate(places) if operands[place].requires_grad and torch.is_grad_enabled()]
        if self._parameters.written or not wanted:
            return [(operands, ())]
        saved = declaration.saved_places(operands, saving(wanted))
        steps = saving(wanted) if saved else ()
        tensors = results(steps)
        given = [place for place in range(declaration.output_count) if tensors[place].is_floating_point()]
        gradients = (operands + [tensors[place] for place in given + saved], steps + step(given, wanted))
        return [(operands, steps), gradients] if given else [(operands, steps)]

    def _readable(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        return [each.resolve_neg() if torch.is_tensor(each) else each for each in self._parameters.bind(args, kwargs)]

    def __repr__(self) -> str:
        return f"<op {self._path}{self.__signature__}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return self._origin(self)

    def __copy__(self) -> "Op":
        return self

    def __deepcopy__(self, memo: Any) -> "Op":
        return self


def _prose(doc: str) -> str:
    """A doc comment without its examples in Rust, and with its links as plain names."""
    doc = re.sub(r"^```(rust)?\n.*?^```\n?", "", doc, flags=re.DOTALL | re.MULTILINE)
    return re.sub(r"\[(`[^`]+`)\](\([\w:]+(\(\))?\))?", r"\1", doc).strip()
