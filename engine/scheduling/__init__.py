"""Decides what each step computes. It knows no tensors."""
