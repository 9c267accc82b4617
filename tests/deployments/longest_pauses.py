"""Runs `lockstep bench --stalls` on a model so small that its steps hide no stall.

PYTHONPATH=tests python tests/deployments/longest_pauses.py [NAME ...]
"""

import shutil
import sys
import tempfile
from pathlib import Path

from lockstep.cli.main import main
from lockstep.engine.checkpoint.locate import locate
from support.models import REAL_MODEL, edit_json

FLAGS = ["--device=cpu", "--load-format=dummy", "--threads=1", f"--kv-cache-tokens={2**20}"]
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2**17,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for path in locate(REAL_MODEL).glob("*.json"):
            shutil.copy(path, folder)
        edit_json(Path(folder, "config.json"), **SIZES)
        main(["bench", folder, *FLAGS, "--stalls", *sys.argv[1:]])
