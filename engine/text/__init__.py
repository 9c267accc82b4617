"""Text to tokens and back: chat templates, detokenising and stop strings."""
