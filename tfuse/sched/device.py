"""The GPU, as data for the cost model."""

from dataclasses import dataclass

WARP = 32
VECTOR_BYTES = 16  # the widest load or store


@dataclass(frozen=True)
class Device:
    """The defaults are an H100 80GB HBM3."""

    architecture: int = 90  # for sm_90
    processors: int = 132
    bandwidth: float = 3.05e12  # bytes a second that a large copy reads plus writes
    l2_bytes: int = 50 << 20
    clock: float = 1.75e9
    registers: int = 65536  # of one processor
    threads: int = 2048  # resident on one processor
    shared_bytes: int = 227 << 10  # the most that one program may ask for
    launch_seconds: float = 2.0e-6  # from the end of one kernel to the start of the next
    # A 32768-wide softmax row still runs at 95% of copy speed from registers.
    max_tile: int = 32768

    @property
    def pipelines(self) -> bool:
        """Triton pipelines a loop with asynchronous copies, which came with sm_80."""
        return self.architecture >= 80

    @property
    def has_dots(self) -> bool:
        """Triton uses tensor cores from sm_80 on."""
        return self.architecture >= 80

    @property
    def has_tma(self) -> bool:
        return self.architecture >= 90

    def flops(self, factor_bytes: int) -> float:
        """What one processor can do in a cycle on tensor cores, or without them if `factor_bytes` is 0."""
        return _TENSOR_FLOPS.get(self.architecture, 512) * 2 / factor_bytes if factor_bytes else 256.0


# With two-byte factors, from the data sheets. Other cards have 1024, or half that for float32 sums if made for games.
_TENSOR_FLOPS = {80: 2048, 90: 4096, 100: 8192, 103: 8192}
H100 = Device()
