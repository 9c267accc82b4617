"""Real binaries for A100 and H100. `pytest -m triton -k compil -rP` lists their resources."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

pytestmark = pytest.mark.triton

SCRIPT = Path(__file__).with_name("compile_for.py")
ROW = "{name:16} {registers:3} registers, {spilled_bytes:4} bytes spilled, {shared_bytes:6} shared"
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}  # sm_80's code must also fit the smaller sm_86
INSTRUCTION = {80: "mma.k16", 90: "wgmma.k16"}


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("shape", "ranks", "dtype"),
    [
        ("1b", 1, "float16"),
        ("8b", 1, "bfloat16"),
        ("70b", 8, "bfloat16"),
        ("others", 1, "bfloat16"),
        ("quantised", 1, "bfloat16"),
    ],
)
def test_every_kernel_compiles_and_fits(capability, shape, ranks, dtype):
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    environment["PYTHONPATH"] = os.pathsep.join(
        [str(SCRIPT.parents[1]), os.environ.get("PYTHONPATH", "")]
    ).strip(os.pathsep)
    command = [sys.executable, SCRIPT, str(capability), shape, str(ranks), dtype]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]

    kernels = list(map(json.loads, result.stdout.splitlines()))
    assert len(kernels) >= 10
    for kernel in kernels:
        print(ROW.format(**kernel))
        assert kernel["shared_bytes"] <= SHARED_BYTES[capability], kernel
        if kernel["name"] == "_product":  # exactness needs every variant on the same instruction
            assert kernel["instructions"] == [INSTRUCTION[capability]], kernel

    # Which thread holds which score decides the order of a softmax's sum.
    orders = defaultdict(set)
    for kernel in kernels:
        if kernel["name"] == "_attend":
            assert kernel["reductions"]
            orders[kernel["constants"]["SIZE"]].add(tuple(kernel["reductions"]))
    assert {len(each) for each in orders.values()} == {1}, orders

    # How many neighbouring inputs a thread holds decides which 16 an instruction adds together.
    widths = defaultdict(set)
    for kernel in kernels:
        if kernel["name"] in ("_product", "_attend"):
            kind = kernel["name"], *map(kernel["constants"].get, ("ENCODING", "SIZE"))
            widths[kind].add(tuple(kernel["operand_widths"]))
    assert {len(each) for each in widths.values()} == {1}, widths
