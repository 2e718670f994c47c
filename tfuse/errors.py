"""The exceptions that tfuse raises. Every layer may import this module."""


class Error(Exception):
    """Base class of every error that tfuse raises."""


class ArgumentError(Error, TypeError):
    """An argument of a fused function has the wrong type, rank, dtype or device."""


class ShapeError(Error, ValueError):
    """The extents of a call do not fit the function or its declared inputs."""


class OptionError(Error, ValueError):
    """An option or mode is unknown, or has a value that it cannot take."""


class TraceError(Error, RuntimeError):
    """The function cannot be traced into a graph."""


class ScheduleError(Error, ValueError):
    """A schedule or a segment is refused. The message gives the reason."""


class IndexRangeError(Error, IndexError, RuntimeError):
    """An index tensor holds a value outside its dimension. Eager raises either of the two built-in types."""


class ExportError(Error, ValueError):
    """A plan cannot be written as a Python file or a picture. The message says what is in the way."""


class MismatchError(Error, AssertionError):
    """`tfuse.check` found a result or a gradient that does not match eager."""


class MemoryLimitError(Error, RuntimeError):
    """No plan was found within `memory_limit`. `least` is the lowest peak of those that were tried, in bytes."""

    def __init__(self, limit: float, least: int, obstacle: str = "") -> None:
        super().__init__(limit, least, obstacle)
        self.limit, self.least, self._obstacle = limit, least, obstacle

    def __str__(self) -> str:
        text = f"no plan stays within memory_limit={self.limit:,.0f}; the least that tfuse can reach is {self.least:,}"
        return text + f", and with {self._obstacle} no product runs in chunks" * bool(self._obstacle)


class InternalError(Error):
    """A fault in tfuse itself. The message names a script that reproduces it."""
