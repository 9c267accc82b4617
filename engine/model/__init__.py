"""The decoder of every family, and a module for each kind of block."""
