"""Speculative decoding: guess several tokens, and check them all in one step."""
