"""A peer lives in a virtual environment of its own, since its pins clash with Lockstep's."""

import os
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

from lockstep.engine.errors import LockstepError


@dataclass(frozen=True)
class Environment:
    folder: Path
    version: str  # of the peer

    @classmethod
    def holding(cls, folder: Path, *packages: str) -> "Environment":
        """The environment in a folder, which must hold one of `packages`."""
        folder = folder.expanduser().absolute()
        sites = list(map(str, folder.glob("lib/python*/site-packages")))
        if (folder / "bin" / "python").exists():
            for package in packages:
                for found in distributions(name=package, path=sites):
                    return cls(folder, f"{package} {found.version}")
        raise LockstepError(f"{folder} is not a virtual environment that holds {packages[0]}")

    @property
    def python(self) -> list[str]:
        return [str(self.folder / "bin" / "python"), "-I"]  # nothing of ours on its import path

    @property
    def vllm_variables(self) -> dict[str, str]:
        """Variables that let vLLM find its tools, and keep it from contacting other hosts."""
        return {
            "PATH": f"{self.folder / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_NO_USAGE_STATS": "1",
        }
