"""Finds a checkpoint and reads its files. No code in a checkpoint is ever run."""
