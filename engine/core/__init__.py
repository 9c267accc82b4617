"""Starts a rank, and runs the leader's loop."""
