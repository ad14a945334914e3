"""A call as a node of autograd. Its gradients are a call with one more step, so every order works alike."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

if TYPE_CHECKING:
    from opforge._operator import Operator

Steps = tuple[int, ...]
Results = tuple[Tensor, ...]
Run = Callable[[Steps, Sequence[Any]], Results]
# The arguments of `apply` that come before the operands.
_LEADING = 3


def step(results: Sequence[int], inputs: Sequence[int]) -> Steps:
    """Given cotangents of `results`, gives the gradients of `inputs`, which are places among the call's tensors."""
    return (len(results), *results, len(inputs), *inputs)


def saving(inputs: Sequence[int]) -> Steps:
    """Gives the outputs and then values for the gradients of `inputs`. A step after this takes those values."""
    return step((), inputs)


def without_saving(steps: Steps) -> Steps:
    return steps[2 + steps[1]:] if steps and not steps[0] else steps


def last_inputs(steps: Steps) -> Steps:
    while steps:
        inputs, steps = steps[1:1 + steps[0]], steps[1 + steps[0]:]
    return inputs


def _remember(ctx: Any, operator: "Operator", steps: Steps, operands: Sequence[Any], results: Results,
              saved: Sequence[Tensor] = ()) -> None:
    if steps and not steps[0]:
        # A traced graph is being differentiated. Its gradients are those of the call without saved values.
        steps = without_saving(steps)
        operands = operands[:len(operator.parameters.all) + (steps[0] if steps else 0)]
        if not steps:
            ctx.mark_non_differentiable(*results[operator.declaration.output_count:])
    ctx.operator, ctx.steps, ctx.places = operator, steps, operator.parameters.tensor_places(operands)
    tensors = [operands[place] for place in ctx.places]
    ctx.others = _with(operands, ctx.places, [None] * len(tensors))
    ctx.save_for_backward(*tensors, *saved)
    ctx.set_materialize_grads(False)
    if forward_ad._current_level >= 0:
        ctx.save_for_forward(*tensors)
        ctx.result_types = [(result.shape, result.dtype, result.device) for result in results]


def _with(values: Sequence[Any], places: Iterable[int], replacements: Iterable[Any]) -> list[Any]:
    changed = list(values)
    for place, replacement in zip(places, replacements):
        changed[place] = replacement
    return changed


def _extend(ctx: Any, steps: Steps, cotangents: Sequence[Tensor]) -> Results:
    tensors = ctx.saved_tensors
    operands, saved = _with(ctx.others, ctx.places, tensors), tensors[len(ctx.places):]
    # A gradient that will be differentiated has to follow from the inputs alone.
    if saved and not torch.is_grad_enabled() and forward_ad._current_level < 0:
        return ctx.operator.call(ctx.saving + steps, [*operands, *cotangents, *saved])
    return ctx.operator.call(ctx.steps + steps, [*operands, *cotangents])


class Tracked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: "Operator", run: Run, steps: Steps, *operands: Any) -> Results:
        places: Sequence[int] = ()
        if not steps and forward_ad._current_level < 0:
            ctx.saving, places = operator.saved_for(operands, ctx.needs_input_grad[_LEADING:])
        results = run(ctx.saving if places else steps, operands)
        outputs = results[:operator.declaration.output_count] if places else results
        _remember(ctx, operator, steps, operands, outputs, [results[place] for place in places])
        return outputs

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad
        # A sparse embedding hands back a sparse cotangent.
        given = {place: one.to_dense() if one.is_sparse else one
                 for place, one in enumerate(cotangents) if one is not None}
        wanted = [at for at, place in enumerate(ctx.places) if needed[_LEADING + place]]
        gradients = _extend(ctx, step(list(given), wanted), list(given.values())) if given and wanted else ()
        return tuple(_with([None] * len(needed), [_LEADING + ctx.places[at] for at in wanted], gradients))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        """The gradients are linear in their cotangents, so their own gradient by those is the Jacobian's product."""
        moved = {at: tangents[_LEADING + place] for at, place in enumerate(ctx.places)}
        given = {at: tangent for at, tangent in moved.items() if tangent is not None}
        zeros = {place: torch.zeros((), dtype=dtype, device=device).expand(shape)
                 for place, (shape, dtype, device) in enumerate(ctx.result_types) if dtype.is_floating_point}
        first = len(ctx.places)
        steps = step(list(zeros), list(given)) + step(range(len(given)), range(first, first + len(zeros)))
        results = _extend(ctx, steps, [*zeros.values(), *given.values()]) if zeros and given else ()
        return tuple(_with([None] * len(ctx.result_types), zeros, results))


class Transformed(Tracked):
    """The form that `torch.func` needs, which is slower to apply."""

    @staticmethod
    def forward(operator: "Operator", run: Run, steps: Steps, *operands: Any) -> Results:  # type: ignore[override]
        return run(steps, operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
        _remember(ctx, inputs[0], inputs[2], inputs[_LEADING:], output)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[Any], operator: "Operator", run: Run, steps: Steps,
             *operands: Any) -> tuple[Results, int]:
        """One call for each entry of the batch."""
        if not info.batch_size:
            raise ValueError(f"{operator.parameters.op}: `vmap` needs a batch that is not empty")
        dims = {place: dim for place, dim in enumerate(in_dims[_LEADING:]) if isinstance(dim, int)}
        entries = zip(*(operands[place].unbind(dim) for place, dim in dims.items()))
        results = [run(steps, _with(operands, dims, entry)) for entry in entries]
        return tuple(torch.stack(batch) for batch in zip(*results)), 0
