"""Dynamo's side: from a Python call to a graph, with guards on what it assumed."""
