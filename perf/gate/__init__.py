"""The regression gate: what tfuse plans for each workload at full size, against a baseline. It needs no GPU."""
