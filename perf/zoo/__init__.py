"""Checks whole models against eager, and measures how much of their time tfuse leaves to PyTorch."""
