"""Environments that have Lockstep's dependencies, which are too large to fetch, but no Lockstep."""

import os
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pybind11

ROOT = Path(__file__).parents[2]

OFFLINE_PIP = {
    "PIP_NO_INDEX": "1",
    "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this one backwards
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
}
_COMPILE_ONCE = {
    "CC": "ccache gcc",
    "CXX": "ccache g++",
    "CCACHE_NOHASHDIR": "1",
    "CPPFLAGS": f"-I{pybind11.get_include()}",  # the same path in every environment
}


class Environment:
    def __init__(self, folder):
        self.folder = folder
        venv.create(folder, symlinks=True)
        self.site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        borrowed = folder / "borrowed"
        borrowed.mkdir()
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if "lockstep" not in entry.name:
                (borrowed / entry.name).symlink_to(entry)
        (self.site / "borrowed.pth").write_text(f"{borrowed}\n")
        for name in "pip", "ray":
            script = Path(shutil.copy(Path(sysconfig.get_path("scripts"), name), folder / "bin"))
            body = script.read_text().partition("\n")[2]
            script.write_text(f"#!{folder}/bin/python\n{body}")

    @property
    def variables(self):
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        path = {"PATH": f"{self.folder}/bin:{os.environ['PATH']}"}
        return inherited | path | OFFLINE_PIP | (_COMPILE_ONCE if shutil.which("ccache") else {})

    def run(self, script, folder=None):
        result = subprocess.run(
            ["sh", "-ec", script],
            cwd=folder or self.folder,
            env=self.variables,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout


def copy_source(target):
    """What Docker would be sent, so nothing that has been built."""
    patterns = [line.removeprefix("**/") for line in (ROOT / ".dockerignore").read_text().split()]
    return shutil.copytree(ROOT, target, ignore=shutil.ignore_patterns(*patterns))


def pip_steps_of_dockerfile(wheels):
    """Those that build the wheel, and then those that install it."""
    steps = (line.removeprefix("RUN ") for line in (ROOT / "Dockerfile").read_text().splitlines())
    build, *install = (
        step[step.index("pip ") :].replace("/wheels", str(wheels))
        for step in steps
        if "pip " in step
    )
    return build, "\n".join(install)
