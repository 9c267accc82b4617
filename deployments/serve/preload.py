"""Imported by each worker of a private Ray as it starts, ahead of any actor.

Only those that were started before the job are meant for Serve's actors. A rank needs none of this.
"""

import gc
import os
from importlib import import_module

_NO_JOB = "ffffffff"

if os.environ.get("RAY_JOB_ID") == _NO_JOB:
    gc.disable()  # imports leave no garbage that is worth looking for
    import_module("lockstep.deployments.serve.replica")
    gc.freeze()
    gc.enable()
