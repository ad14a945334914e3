import os
from collections.abc import Sequence
from typing import Any, final

import torch

VERSION: str

class DeclarationError(ValueError):
    """The text of an op has a mistake."""

class Fault(RuntimeError):
    """An op met an index, divisor or range in its data that it cannot use."""

class Unreadable(TypeError):
    """A tensor has no strided memory on the CPU or a GPU."""

@final
class Declaration:
    """A parsed op. `src/operands.rs` says what `operands` and `steps` hold."""

    @property
    def path(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def doc(self) -> str: ...
    @property
    def signature(self) -> str: ...
    @property
    def fingerprint(self) -> str:
        """The same for equal declarations with equal callees, in every process."""
    @property
    def output_count(self) -> int: ...
    @property
    def type_names(self) -> list[str]: ...
    @property
    def parameters(self) -> list[dict[str, Any]]: ...
    def run(self, operands: Sequence[Any], steps: Sequence[int], stage: str | None = None) -> tuple[torch.Tensor, ...]:
        """Reads the tensors' memory as it is, and knows nothing of autograd."""
    def profile(self, operands: Sequence[Any], steps: Sequence[int]) -> str: ...
    def describe(self, operands: Sequence[Any], steps: Sequence[int], as_source: bool) -> str: ...
    def result_types(self, operands: Sequence[Any], steps: Sequence[int]) -> list[tuple[torch.dtype, list[int]]]:
        """With no steps, sizes and integers may be symbolic."""
    def saved_places(self, operands: Sequence[Any], steps: Sequence[int]) -> list[int]:
        """Which results of a call that saves values its gradient takes. None, if a size or an integer is symbolic."""

def parse(text: str) -> list[Declaration]: ...
def load(path: str | os.PathLike[str]) -> list[Declaration]: ...
def standard() -> list[Declaration]: ...
def check_faults() -> None:
    """Waits for every GPU that an op has run on, and raises and clears a fault that one has met."""

def provoke_panic(message: str) -> None: ...
