"""Loop nests as Triton source, and plans as Python host programs."""
