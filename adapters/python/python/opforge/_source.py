"""Reading ops from text, and finding them again when they are unpickled."""

import contextlib
import os
from collections.abc import Iterable
from functools import cache, lru_cache, partial, reduce
from pathlib import Path
from typing import Any

from opforge import _native
from opforge._op import Op, Origin


class Ops:
    """The ops of a source, as attributes. Those of a `mod m` are under the attribute `m`."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"there is no op `{name}`; there are: {', '.join(vars(self)) or 'none'}")

    def __repr__(self) -> str:
        return f"<ops {', '.join(vars(self))}>"


def parse(text: str) -> Ops:
    """The ops that Rust source declares with `#[op]`. A mistake in it is a `DeclarationError`."""
    if not isinstance(text, str):
        raise TypeError(f"`parse` takes the text of a source, not {type(text).__name__}; `load` takes a path")
    return _gather(_native.parse(text), lambda op: (parsed_op, (text, op._path)))


def load(path: str | os.PathLike[str]) -> Ops:
    """As `parse`, from a file and the files of its modules."""
    file = Path(path)
    is_regular = file.stat() and file.is_file()
    declarations = _native.load(file)
    text = file.read_text("utf-8") if is_regular else ""
    return _gather(declarations, partial(_origin_in_file, str(file.absolute()), text))


@cache
def standard() -> Ops:
    return _gather(_native.standard(), lambda op: (standard_op, (op._path,)))


def _gather(declarations: Iterable[_native.Declaration], origin: Origin) -> Ops:
    root = Ops()
    for declaration in declarations:
        *modules, name = declaration.path.split("::")
        holder = root
        for module in modules:
            holder = vars(holder).setdefault(module, Ops())
        vars(holder)[name] = Op(declaration, origin)
    return root


def _origin_in_file(file: str, text: str, op: Op) -> tuple[Any, tuple[Any, ...]]:
    """By its text if that is all that it needs, so that the pickle does without the file."""
    with contextlib.suppress(_native.DeclarationError, AttributeError):
        if parsed_op(text, op._path).operator is op.operator:
            return parsed_op, (text, op._path)
    return loaded_op, (file, op._path)


def _find(ops: Any, path: str) -> Op:
    return reduce(getattr, path.split("::"), ops)


# A pickled model may hold many ops of one text.
_parse_again = lru_cache(maxsize=8)(parse)


# Pickles refer to these three by name.
def parsed_op(text: str, path: str) -> Op:
    return _find(_parse_again(text), path)


def loaded_op(file: str, path: str) -> Op:
    return _find(load(file), path)


def standard_op(path: str) -> Op:
    return _find(standard(), path)
