"""Export SwiGLU with its backward to one file, and run that in a process that cannot import tfuse.

python examples/export.py [folder]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F

import tfuse

USE = """
import sys
sys.modules["tfuse"] = None  # Importing it now fails.

import torch
from swiglu_kernels import DEVICE, swiglu

x = torch.randn(8, 256, device=DEVICE, requires_grad=True)
gate, value = x.chunk(2, -1)
ours, eager = swiglu(x), torch.nn.functional.silu(gate) * value
torch.testing.assert_close(*([y, *torch.autograd.grad(y.sum(), x)] for y in (ours, eager)))
print("The exported kernels match eager, with no tfuse.")
"""


@tfuse.fuse
def swiglu(x: torch.Tensor) -> torch.Tensor:
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


with tempfile.TemporaryDirectory() as scratch:
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else scratch)
    # A meta tensor needs no memory and no GPU. Since it requires grad, the file has a backward.
    swiglu.plan(torch.empty(8, 256, device="meta", requires_grad=True)).export(folder / "swiglu_kernels.py")
    environment = os.environ | ({} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"})
    subprocess.run([sys.executable, "-c", USE], cwd=folder, env=environment, check=True)
