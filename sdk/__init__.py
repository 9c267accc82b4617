"""Lockstep: exact, tensor-parallel LLM serving on Ray."""
