"""How the suite words what went wrong."""

from collections.abc import Iterator
from contextlib import contextmanager


class UsageError(Exception):
    """The user's mistake. The command line prints it without a traceback and exits with 2."""


@contextmanager
def needing_extra() -> Iterator[None]:
    """Around an import of what only the extra `perf` installs."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        raise UsageError(f"this needs {package}; install it, or tfuse with its extra `perf`") from None


def summary(error: BaseException) -> str:
    """The type and the start of the message: compilers attach whole graphs to theirs."""
    return f"{type(error).__name__}: {error}".strip()[:2000]
