"""Installed as `lockstep.examples`, for `lockstep examples` to print."""
