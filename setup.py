"""Builds the C++ kernels. Everything else is declared in pyproject.toml."""

from hashlib import blake2b
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

NATIVE = Path("kernels/cpu/native")
SOURCES, HEADERS = sorted(NATIVE.glob("*.cpp")), sorted(NATIVE.glob("*.h"))

# Part of the build id. Unlike the binary's digest, it is the same on every node that compiles.
DIGEST = blake2b(b"\0".join(map(Path.read_bytes, SOURCES + HEADERS)), digest_size=8).hexdigest()

ParallelCompile().install()

setup(
    ext_modules=[
        Pybind11Extension(
            "lockstep.kernels.cpu._native",
            sources=list(map(str, SOURCES)),
            depends=list(map(str, HEADERS)),
            define_macros=[("LOCKSTEP_SOURCE_DIGEST", f'"{DIGEST}"')],
            cxx_std=17,
            # The compiler must not fuse a multiply and an add by itself: that changes the bits.
            extra_compile_args=["-O3", "-ffp-contract=off", "-fno-math-errno", "-pthread"],
            extra_link_args=["-pthread"],
        )
    ]
)
