"""The decoder, its description, and how its weights are divided among ranks."""
