"""Builds the C++ kernels. Everything else is declared in pyproject.toml."""

from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

NATIVE = Path("kernels/cpu/native")

ParallelCompile().install()

setup(
    ext_modules=[
        Pybind11Extension(
            "lockstep.kernels.cpu._native",
            sources=sorted(map(str, NATIVE.glob("*.cpp"))),
            depends=sorted(map(str, NATIVE.glob("*.h"))),
            cxx_std=17,
            # The compiler must not fuse a multiply and an add by itself: that changes the bits.
            extra_compile_args=["-O3", "-ffp-contract=off", "-fno-math-errno", "-pthread"],
            extra_link_args=["-pthread"],
        )
    ]
)
