"""How the suite words what went wrong."""


class UsageError(Exception):
    """The user's mistake. The command line prints it without a traceback and exits with 2."""


def summary(error: BaseException) -> str:
    """The type and the start of the message: compilers attach whole graphs to theirs."""
    return f"{type(error).__name__}: {error}".strip()[:2000]
