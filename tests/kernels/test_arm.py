"""The kernels, cross-compiled for Arm and run under QEMU, give the bits that x86 gives."""

import subprocess
import sysconfig
from pathlib import Path

import pybind11
import pytest

from lockstep.kernels.cpu._native import instruction_sets
from support.hosts import require

pytestmark = pytest.mark.cluster

HERE = Path(__file__).parent
NATIVE = HERE.parents[1] / "kernels/cpu/native"
CROSS_COMPILER = "aarch64-linux-gnu-g++"
FLAGS = ["-std=c++17", "-ffp-contract=off", "-fno-math-errno", "-pthread", f"-I{NATIVE}"]


def output_of(*command):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE).stdout


def built(compiler, instruction_set, level, folder):
    names = (f"isa_{instruction_set}", "compact", "thread_pool")
    sources = [HERE / "digests.cpp", *(NATIVE / f"{name}.cpp" for name in names)]
    program, chosen = folder / instruction_set, f"-DINSTRUCTION_SET={instruction_set}"
    output_of(compiler, *FLAGS, level, chosen, "-static", *sources, "-o", program)
    return program


def test_neon_gives_the_same_bits_in_every_operation(tmp_path):
    require(CROSS_COMPILER, "qemu-aarch64")
    if "avx2" not in instruction_sets():
        pytest.skip("this needs an x86 processor with AVX2")
    on_x86 = output_of(built("g++", "avx2", "-O1", tmp_path)).splitlines()
    neon = built(CROSS_COMPILER, "neon", "-O3", tmp_path)
    assert output_of("qemu-aarch64", "-cpu", "neoverse-n1", neon).splitlines() == on_x86
    assert (
        len({line.split()[1] for line in on_x86}) > 230
    )  # few results are alike, as NaNs would be


def test_the_rest_of_the_module_compiles_for_arm():
    require(CROSS_COMPILER)
    headers = [f"-I{each}" for each in (pybind11.get_include(), sysconfig.get_path("include"))]
    checks = ["-fsyntax-only", "-fvisibility=hidden", '-DLOCKSTEP_SOURCE_DIGEST=""']
    assert not output_of(CROSS_COMPILER, *FLAGS, *headers, *checks, *NATIVE.glob("*.cpp"))
