"""The standard ops. `help(opforge.ops.conv2d)` gives one's documentation and signature."""

from opforge._source import standard as _standard

globals().update(vars(_standard()))
__all__ = [*sorted(vars(_standard()))]  # noqa: PLE0604
