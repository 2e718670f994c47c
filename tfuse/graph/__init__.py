"""The dataflow graph of primitives, its extents and its index algebra."""
