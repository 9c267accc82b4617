"""Real binaries for A100, H100 and B200. `pytest -m triton -k budget -rP` lists their resources.

They are built by the Triton that is installed, and by each in `$LOCKSTEP_TEST_TRITONS`, a list of
folders like `$PATH`. Those others build only what `work_for` says their version can change.
"""

import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from importlib.metadata import distributions
from pathlib import Path

import pytest
from packaging.version import Version

from support import sass

pytestmark = pytest.mark.triton

SCRIPT = Path(__file__).with_name("compile_for.py")
TRITONS = ["", *filter(None, os.environ.get("LOCKSTEP_TEST_TRITONS", "").split(os.pathsep))]
GROUPS = "ranks,quantised,experts,others,lines"
MATMULS = ("matmul", "persistent_matmul")
FIRST_FENCING = Version("3.7.1")

SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024}  # sm_80's code also runs on sm_86
DOT = {80: "mma.k16", 90: "wgmma.k16", 100: "tcgen05.mma.f16"}
ROW = "sm_{capability} {name:18} {registers:3} registers, {spilled_bytes:3} bytes spilled"


def work_for(folder):
    """The script's arguments, for the Triton in this folder."""
    hopper = f"90:served,{GROUPS},adapters,unfixed"
    if not folder:
        return [f"80:served,{GROUPS},adapters", hopper, f"100:served,{GROUPS},adapters"]
    # Kernels that use no tensor core are alike on every target, so Hopper stands for all.
    on_tensor_cores = f"warmed_up,{GROUPS}:{','.join(['attend', *MATMULS])}"
    (triton,) = distributions(name="triton", path=[folder])
    is_fenced = Version(triton.version) >= FIRST_FENCING  # Lockstep refuses Blackwell otherwise
    return [f"80:{on_tensor_cores}", hopper, *[f"100:{on_tensor_cores}"] * is_fenced]


@pytest.fixture(scope="module", params=TRITONS, ids=lambda folder: Path(folder).name or "installed")
def compiled(request):
    paths = [request.param, str(SCRIPT.parents[1]), os.environ.get("PYTHONPATH")]
    environment = {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    command = [sys.executable, SCRIPT, *work_for(request.param)]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return list(map(json.loads, result.stdout.splitlines()))


@pytest.fixture
def binaries(compiled):
    return [each for each in compiled if each["group"] != "unfixed"]


def named(binaries, *names):
    found = [each for each in binaries if each["name"] in names]
    assert {each["name"] for each in found} == set(names)
    return found


def has_few_queries(binary):
    """Then it runs on `mma`, whose operands pass through registers, on every target."""
    return binary["constants"].get("TILE_QUERIES", 64) < 64


def distinct(binaries, fact, *constants):
    """The values of `fact`, among the variants of one target that share these constants."""
    values = defaultdict(set)
    for each in binaries:
        kind = each["capability"], each["has_8_bit_cache"], *map(each["constants"].get, constants)
        values[kind].add(tuple(each[fact]))
    return values


@pytest.mark.parametrize("compiled", [""], ids=["installed"], indirect=True)
def test_every_kernel_of_the_source_is_compiled_for_every_target(binaries):
    from lockstep.kernels import cuda

    source = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"Launch\(\s*(\w+),", source))
    for capability in DOT:
        names = {each["name"] for each in binaries if each["capability"] == capability}
        assert names == launched - ({"persistent_matmul"} if capability == 80 else set())


def test_registers_spills_and_shared_memory_are_within_budget(binaries):
    for each in binaries:
        print(each["triton"], ROW.format(**each))
        assert each["shared_bytes"] <= SHARED_BYTES[each["capability"]], each
        if each["name"] == "attend":
            # Prefill holds a span's sums and those before it. Hopper spills only between spans.
            assert each["spilled_bytes"] <= (64 if each["capability"] == 90 else 768), each
            assert each["spills_in_main_loop"] <= (0 if each["capability"] == 90 else 32), each
        elif each["name"] in MATMULS:
            is_plain = not each["constants"].get("ENCODING")
            assert each["spilled_bytes"] <= (0 if is_plain else 16), each
            assert not each["spills_in_main_loop"], each
            assert (
                each["registers"] <= {16: 128, 64: 192, 128: 255}[each["constants"]["TILE_ROWS"]]
            ), each
        else:
            assert each["registers"] <= 128, each
            assert each["spilled_bytes"] <= 64, each


def test_every_variant_sums_in_one_order(binaries):
    multiplying = named(binaries, "attend", *MATMULS)
    for each in multiplying:
        assert each["dots"] == [DOT[80 if has_few_queries(each) else each["capability"]]], each
    # How many neighbouring inputs a thread holds decides which 16 an instruction adds together.
    orders = [distinct(multiplying, "operand_widths", "ENCODING", "SIZE", "ROPE")]
    # Which thread holds which value decides the order of a softmax's sum, and of a norm's.
    for name, size in ("attend", "SIZE"), ("_norm", "WIDTH"):
        assert all(each["sum_layouts"] for each in named(binaries, name))
        orders.append(distinct(named(binaries, name), "sum_layouts", size, "ROPE"))
    for values in orders:
        assert {len(each) for each in values.values()} == {1}, values


def test_nothing_overwrites_the_registers_that_a_wgmma_is_reading(binaries):
    reading = {each["name"] for each in binaries if each["has_left_registers"]}
    assert reading == {"matmul", "attend"}
    assert not [each for each in binaries if each["hazards"]]


def test_without_its_wait_a_quantised_matmul_would_have_that_hazard(compiled):
    unfixed = [each for each in compiled if each["group"] == "unfixed"]
    is_affected = Version(unfixed[0]["triton"]) < Version("3.8")
    assert any(each["hazards"] for each in unfixed) == is_affected


def test_no_wgmma_is_serialised(binaries):
    assert not [each for each in binaries if each["is_serialised"]]


def test_main_loops_load_ahead_and_fence_those_loads(binaries):
    for each in named(binaries, "attend", *MATMULS):
        loop, constants = each["main_loop"], each["constants"]
        is_plain = each["name"] in MATMULS and not constants.get("ENCODING")
        if each["capability"] >= 90 and is_plain and constants["TILE_ROWS"] > 16:
            assert "cp.async.bulk.tensor" in loop, each
        else:
            assert "cp.async" in loop, each
        if (
            each["capability"] >= 90
        ):  # two tiles on their way, and one that tensor cores are reading
            assert each["buffers"] >= (
                2 if each["has_8_bit_cache"] or constants.get("ENCODING") else 3
            ), each
        # Quantised weights are copied for threads to read, not for tensor cores.
        feeds_dot = "cp.async" in loop and not (
            constants.get("ENCODING") and each["has_descriptor"]
        )
        feeds_dot &= not has_few_queries(each)
        if feeds_dot and each["capability"] >= 90 and Version(each["triton"]) >= FIRST_FENCING:
            assert "fence.proxy.async" in loop, each


LOOP = """
.L_x_0:
    /*00*/ {before} ;
    /*10*/ HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0 ;
    /*20*/ WARPGROUP.DEPBAR.LE gsb0, {pending} ;
    /*30*/ @P0 BRA `(.L_x_0) ;
    /*40*/ EXIT ;
"""


@pytest.mark.parametrize(
    ("before", "pending", "is_hazard"),
    [
        ("F2FP.BF16.F32.PACK_AB R11, R2, R3", "0x1", True),
        ("LDS.128 R6, [R0]", "0x1", True),
        ("LOP3.LUT P0, R9, R1, 0x8, RZ, 0xc0, !PT", "0x1", True),
        ("F2FP.BF16.F32.PACK_AB R11, R2, R3", "0x0", False),
        ("F2FP.BF16.F32.PACK_AB R12, R8, R9", "0x1", False),
        ("STS [R0], R8", "0x1", False),
    ],
)
def test_the_hazard_is_found_round_a_loop(before, pending, is_hazard):
    code = sass.parse(LOOP.format(before=before, pending=pending))
    assert sass.wgmma_hazards(code) == [before] * is_hazard
