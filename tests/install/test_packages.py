"""Each form of the package, installed away from the checkout. The wheel serves the real model."""

import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

from support.hosts import require
from support.installs import ROOT, Environment, copy_source, pip_steps_of_dockerfile
from support.models import REAL_MODEL
from support.servers import LOCKSTEP, serving

pytestmark = pytest.mark.cluster

QUESTION = "What is the capital of France?"


@pytest.fixture
def fresh(tmp_path):
    environment = Environment(tmp_path / "env")
    environment.run("! python -c 'import lockstep'")
    return environment


def files_in(wheel):
    return {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}


def check_install(environment, wheel, model):
    """It has the wheel's files, and they are the ones that run."""
    files = (environment.site / "lockstep").rglob("*")
    installed = {path for path in files if path.is_file() and path.suffix != ".pyc"}
    assert installed == {environment.site / name for name in files_in(wheel)}
    origin = environment.run("python -c 'import lockstep; print(lockstep.__file__)'")
    assert Path(origin.strip()).parent == environment.site / "lockstep"
    assert "ray/aws.yaml" in environment.run("lockstep examples")
    scoring = f"lockstep perplexity {model} --device cpu --text {ROOT / 'MANIFEST.in'}"
    assert environment.run(scoring).startswith("perplexity ")


def test_the_dockerfiles_wheel_serves_with_dockers_small_shared_memory(fresh, wheel, real_model):
    if subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("needs root")
    _, install = pip_steps_of_dockerfile(wheel.parent)
    fresh.run(f"TORCH_INDEX=unused\n{install}")
    small = ["unshare", "--mount", "sh", "-ec"]
    small += ['mount -t tmpfs -o size=64m shm /dev/shm; exec "$@"', "small"]

    check_install(fresh, wheel, real_model)
    outside = [*small, "env", "-u", "PYTHONPATH", "-C", fresh.folder]
    command = fresh.folder / "bin" / "lockstep"
    with serving(REAL_MODEL, "--tp", 2, under=outside, program=command) as server:
        reply = server.chat(QUESTION, temperature=0, max_tokens=12)
        assert "Paris" in reply.choices[0].message.content
        for rank in server.replicas()[0]["ranks"]:
            loaded = Path(f"/proc/{rank['pid']}/maps").read_text()
            assert f"{fresh.site}/lockstep/kernels/cpu/_native" in loaded

    report = subprocess.run([*small, LOCKSTEP, "doctor"], capture_output=True, text=True).stdout
    assert "warning Shared memory  64 MiB free" in report
    assert "--shm-size" in report


def test_an_sdist_installs_the_same(fresh, tmp_path, wheel, tiny_model):
    source = copy_source(tmp_path / "source")
    fresh.run(f"python -m build --sdist --no-isolation --outdir {tmp_path}", source)
    shutil.rmtree(source)
    fresh.run(f"pip install {tmp_path}/*.tar.gz")
    check_install(fresh, wheel, tiny_model)


def test_a_git_url_installs_the_same(fresh, tmp_path, wheel, tiny_model):
    source = copy_source(tmp_path / "source")
    commit = "git -c user.name=Test -c user.email=test@example.invalid commit -qm Source"
    fresh.run(f"git init -q; git add .; {commit}", source)
    fresh.run(f"pip install git+{source.as_uri()}")
    shutil.rmtree(source)
    check_install(fresh, wheel, tiny_model)


def test_the_wheel_holds_every_source_file_and_only_under_lockstep(wheel):
    places = {"sdk": "", "configs": "examples/"}
    places |= {name: f"{name}/" for name in ("kernels", "engine", "cluster", "deployments", "cli")}
    expected = {
        f"lockstep/{place}{path.relative_to(ROOT / folder)}"
        for folder, place in places.items()
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and path.suffix not in (".pyc", ".so", ".h", ".cpp")
    }
    assert {name for name in files_in(wheel) if not name.endswith(".so")} == expected


def test_the_dockerfile_passes_buildkits_and_hadolints_rules():
    require(linter := Path(LOCKSTEP).with_name("tally").as_posix())
    flags = ["--slow-checks=off", "--fail-level=warning"]  # the slow ones ask a registry
    result = subprocess.run([linter, "lint", *flags, ROOT / "Dockerfile"], capture_output=True)
    assert result.returncode == 0, result.stdout
