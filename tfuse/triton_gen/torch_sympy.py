"""Adapts torch's private sympy printer, which knows the functions that tracing leaves in expressions."""

import sympy
from torch.utils._sympy.printers import PythonPrinter

from tfuse.graph.extents import Extent, as_fraction


class _Printer(PythonPrinter):
    def _print_floor(self, expr: sympy.Expr) -> str:
        dividend, divisor = as_fraction(expr)
        return f"(({python(dividend)}) // ({python(divisor)}))"

    def _print_Mul(self, expr: sympy.Expr) -> str:
        """Sympy drops a floor that it knows to be exact, and a fraction would make a float of the whole."""
        factor, rest = expr.as_coeff_Mul()
        if expr.is_integer and factor.is_Rational and not factor.is_Integer:
            return f"(({python(rest * factor.p)}) // {factor.q})"
        return str(super()._print_Mul(expr))

    def _print_Max(self, expr: sympy.Expr) -> str:
        return f"max({', '.join(map(python, expr.args))})"

    def _print_Min(self, expr: sympy.Expr) -> str:
        return f"min({', '.join(map(python, expr.args))})"

    def _print_Bounded(self, expr: sympy.Symbol) -> str:
        return str(expr.name)


def python(extent: Extent) -> str:
    """An extent, or any traced scalar, as Python."""
    return str(extent) if isinstance(extent, int) else str(_Printer().doprint(extent))
