"""Reaches a server, or starts one for a command."""
