"""Compiles, launches and interprets generated kernels."""
