"""The soak's verdict."""

import runpy
from collections import Counter
from pathlib import Path

faults_in = runpy.run_path(str(Path(__file__).with_name("soak.py")))["faults_in"]


def test_a_soak_fails_on_a_failed_call_or_on_memory_that_goes_on_growing():
    good = Counter({"finished": 9, "hung up": 1, "status 429": 5})
    settling = [[gateway, 200, 300, 100, 50] for gateway in (100, 160, 170, 171, 171)]
    leaking = [[gateway, 200, 300, 100, 50] for gateway in (100, 110, 120, 130, 140)]
    assert faults_in(good, settling) == []
    assert faults_in(good, leaking) == ["lockstep:gateway grew by 20 MiB"]
    assert faults_in(good + Counter(["status 503"]), settling) == ["1 calls: status 503"]
    assert faults_in(Counter(["status 429"]), settling) == ["no call finished"]
