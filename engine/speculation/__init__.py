"""Speculative decoding: propose several tokens, and verify them all in one step."""
