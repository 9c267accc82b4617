"""The stages of `lockstep doctor --gpu`: as they are on a device, and shrunk in the interpreter."""

import json

import pytest

from lockstep.cli.doctor.gpu import kernels as kernel_checks
from lockstep.cli.doctor.gpu import soak
from lockstep.cli.doctor.gpu.sizes import Sizes
from lockstep.cli.doctor.gpu.stages import StageRunner
from support.gpu_sizes import SIZES

STAGES = {
    "environment": 6,
    "kernels": 12,
    "soak": 7,
    "real shapes": 4,
    "benchmark": 7,
    "2 ranks": 2,
}


@pytest.mark.timeout(3600)
def test_every_stage_passes_without_ray(target, tmp_path, monkeypatch):
    if target == ("cuda", "float16"):
        pytest.skip("the stages choose their own types")
    (tmp_path / "ray.py").write_text("raise ImportError('there is no Ray on this machine')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    sizes = SIZES if target.device == "cpu" else Sizes()
    StageRunner(sizes, tmp_path / "report.json", timeout_factor=3).run_all()

    report = json.loads((tmp_path / "report.json").read_text())
    assert not [stage for stage in report["stages"] if stage["status"] != "passed"]
    assert report["passed"]
    for stage, (name, least_checks) in zip(report["stages"], STAGES.items(), strict=False):
        assert (stage["name"], len(stage["checks"]) >= least_checks) == (name, True)
    details = [check["detail"] for check in report["stages"][4]["checks"]]
    assert {each.get("engine") for each in details} == {None, "Lockstep", "--no-exact"}


@pytest.mark.triton
@pytest.mark.parametrize(
    ("stage", "is_wrong", "cause"),
    [
        (soak, lambda call, rows: call == 2, "1 of 1 repeats gave other bits"),
        (soak, lambda call, rows: rows == 1, "other bits than they do among 70"),
        (soak, lambda call, rows: True, "not close"),
        (kernel_checks, lambda call, rows: rows == 3, "depend on the other rows"),
        (kernel_checks, lambda call, rows: True, "not close"),
    ],
)
def test_a_faulty_matmul_is_caught(interpreter, monkeypatch, stage, is_wrong, cause):
    from lockstep.kernels.cuda.kernels import TritonKernels

    linear, calls = TritonKernels.linear, []

    def faulty(kernels, x, weights, out):
        linear(kernels, x, weights, out)
        calls.append(out)
        out[0, 0] += is_wrong(len(calls), len(x))

    monkeypatch.setattr(TritonKernels, "linear", faulty)
    with pytest.raises(AssertionError, match=cause):
        dict(stage.run(SIZES))["matmul, 16-bit"]()
