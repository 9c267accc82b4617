"""Picks tokens from logits, under each request's settings."""
