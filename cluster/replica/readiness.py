"""Each rank's state, in a file named by its process id, for a pod's readiness probe to read."""

import os
from pathlib import Path
from typing import Literal

FOLDER_VARIABLE = "LOCKSTEP_RANK_STATES"


def report_state(state: Literal["loading", "serving"]) -> None:
    """Writes this rank's file. A killed rank leaves it, so check that its process lives."""
    if folder := os.environ.get(FOLDER_VARIABLE):
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, str(os.getpid())).write_text(state + "\n")
