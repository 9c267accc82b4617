"""The worked example trains the real model with the real TRL."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.adapters import logprobs_by
from support.servers import serving

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "grpo.py"


@pytest.mark.cluster
def test_each_step_samples_from_new_weights_and_rescores_to_the_bit(real_model, tmp_path):
    from transformers import AutoModelForCausalLM

    with serving(real_model, "--enable-weight-updates") as server:
        arguments = ["--model", real_model, "--url", server.url, "--save", tmp_path]
        ran = subprocess.run(
            [sys.executable, "-P", EXAMPLE, *arguments], capture_output=True, text=True
        )
        assert ran.returncode == 0, ran.stderr[-3000:]
        versions = re.findall(r"Weights (\w+): \d+ sampled and rescored .* bit-equal", ran.stdout)
        assert len(set(versions)) == 3

        tokens = list(range(500, 520))
        server.http.post(
            "/update_weights_from_disk", json={"model_path": str(tmp_path)}
        ).raise_for_status()
        ours = server.complete(tokens, max_tokens=0, echo=True, logprobs=0).choices[0].logprobs
    theirs = logprobs_by(AutoModelForCausalLM.from_pretrained(tmp_path), tokens)
    assert ours.token_logprobs[1:] == pytest.approx(theirs.tolist(), abs=2e-3)
