"""Starts a Ray, or joins one."""
