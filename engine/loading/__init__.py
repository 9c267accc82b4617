"""Turns a checkpoint's tensors into one rank's packed weights."""
