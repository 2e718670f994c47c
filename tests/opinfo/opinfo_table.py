"""Writes the last section of docs/ops.md from the results of `opinfo_run.py`."""

import argparse
import re
import textwrap
from collections import defaultdict
from pathlib import Path

import torch
from opinfo_cases import all_cases, database
from opinfo_run import BAD, read_results, summary

HEADING = "## Results"
# Why an ATen op has no lowering, by a pattern for its name. The first that matches counts.
REASONS = {
    r"_?linalg_.*|cholesky.*|geqrf|ormqr|lu_unpack|triangular_solve|_trilinear": "Dense linear algebra",
    r"_fft_.*": "A Fourier transform",
    r"complex|polar|_conj_physical": "Complex numbers",
    r".*sparse.*|to_dense|_to_dense": "Sparse tensors",
    r"kthvalue|(nan)?median|mode|multinomial|isin": "It sorts or selects in rows of any length, and no primitive does",
    r"grid_sampler_.d_backward": "Backward is one kernel with atomics either way, and planning it took up to minutes",
    r"nonzero.*|masked_select|_?unique.*|bincount|repeat_interleave": "The size of its result depends on data",
    r"_?histogram.*": "A histogram, which PyTorch counts in shared memory and tfuse cannot",
    r"_?(embedding_bag|segment_reduce|ctc_loss).*": "It loops over segments whose lengths are data",
    r"_[cp]dist_.*": "It reuses tiles of both operands, as a matrix product does",
    r"hash_tensor": "No fold joins by exclusive or",
    r"normal": "Eager checks on the host that no deviation is negative",
    r"_local_scalar_dense|equal|allclose|_assert.*|is_nonzero": "It gives a Python value, or raises on the host",
    r"resize(_as)?_?|set_?": "It changes a tensor's storage",
}
KINDS = {
    "fused": "Fused",
    "no kernel": "Views and metadata, which launch nothing",
    "library": "Products and convolutions, as kernels or library calls",
    "partly": "Fused for some arguments or in one pass",
    "left": "Left to PyTorch",
    "broken": "Run outside the graph by Dynamo",
    "untested": "No case ran",
}


def reason_for(target, said):
    """`said` is the segment's own reason, which for most ops only names the missing lowering."""
    if kernels := re.search(r"no kernels for torch\.(\w+) tensors of layout torch\.(\w+)", said):
        dtype, layout = kernels.groups()
        return (
            "Complex numbers" if "complex" in dtype else "Sparse tensors" if layout != "strided" else f"{dtype} tensors"
        )
    name = target.split(".")[1] if target.startswith("aten.") else target
    for pattern, reason in REASONS.items():
        if re.fullmatch(pattern, name):
            return reason
    if re.match(r"tfuse has no lowering|its decomposition", said):
        raise SystemExit(f"{target} is left to PyTorch ({said}). Lower it, or give the reason in {__file__}")
    return said[0].upper() + said[1:]


def kind_of(records):
    ran = [record for record in records if record["status"] == "passed"]
    whole = [record for record in ran if not record["left"] and not record["broken"]]
    if not ran:
        return "untested"
    if any(record["left"] for record in ran):
        return "partly" if any(record["launches"] for record in whole) else "left"
    if not any(record["launches"] or record["library"] for record in whole):
        return "broken" if len(whole) < len(ran) else "no kernel"
    return "library" if any(record["library"] for record in whole) else "fused"


def listed(names):
    return ", ".join(f"`{name.replace('nn.functional.', 'F.')}`" for name in sorted(names, key=str.lower))


def section(records, commit):
    by_op = {name: [] for name in database()}
    for record in records:
        by_op[record["op"]].append(record)
    by_kind = {kind: [op for op, own in by_op.items() if kind_of(own) == kind] for kind in KINDS}
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU, in Triton's interpreter"
    lines = [
        HEADING,
        "",
        f"At commit `{commit}`, with torch {torch.__version__.split('+')[0]} on {device}:",
        "",
        f"> {summary(records)}. The suite has {len(all_cases())} cases in all.",
        "",
        "| | Ops |",
        "|---|---|",
        *(f"| {title} | {len(by_kind[kind])} |" for kind, title in KINDS.items()),
    ]
    for kind, title in KINDS.items():
        if by_kind[kind]:
            lines += ["", f"### {title}", ""]
        if kind not in ("partly", "left"):
            lines += textwrap.wrap(listed(by_kind[kind]), 120)
        elif by_kind[kind]:
            by_reason = defaultdict(set)
            for op in by_kind[kind]:
                for target, said in (pair for record in by_op[op] for pair in record["left"]):
                    by_reason[reason_for(target, said)].add(op)
            lines += ["The reasons are of design. None rests on timing the two kernels.", ""] * (kind == "left")
            lines += ["| What is left, or why | Ops |", "|---|---|"]
            lines += [f"| {reason} | {listed(ops)} |" for reason, ops in sorted(by_reason.items())]
    for title, statuses in (("an excused", ("excused",)), ("a failed", BAD)):
        if ops := {record["op"] for record in records if record["status"] in statuses}:
            lines += ["", f"### With {title} case", "", *textwrap.wrap(listed(ops), 120)]
    return "\n".join([*lines, ""])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a folder that is named after its commit")
    parser.add_argument("page", type=Path)
    options = parser.parse_args()
    known = read_results(options.results)
    seen = {name.rpartition("-")[0] for name in known}
    if missing := [str(case) for case in all_cases() if str(case).rpartition("-")[0] not in seen]:
        parser.error(f"{options.results} lacks some ops or dtypes, such as {missing[0]}; run `make test-long`")
    kept = options.page.read_text().partition(HEADING)[0]
    options.page.write_text(kept + section(list(known.values()), options.results.name))


if __name__ == "__main__":
    main()
