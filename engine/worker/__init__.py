"""Runs a step on one rank: the model, then the sampler."""
