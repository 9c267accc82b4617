import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.cluster
def test_groups_pack_when_they_fit_span_when_not_and_see_each_other_s_gpus():
    script = Path(__file__).with_name("logical_gpus.py")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    groups = json.loads(next(line for line in result.stdout.splitlines() if line.startswith("[[")))

    assert [len({rank["node"] for rank in ranks}) for ranks in groups] == [2, 1, 1]
    for ranks in groups:
        for node in {rank["node"] for rank in ranks}:
            here = [rank for rank in ranks if rank["node"] == node]
            granted = sorted(rank["granted"] for rank in here)  # Ray shows each actor just one
            assert {rank["visible"] for rank in here} == {",".join(granted)}
            assert [rank["index"] for rank in here] == list(range(len(set(granted))))
        assert not any(rank["has_torch"] for rank in ranks)
