"""Turns requests into tokens, and tokens into text. Knows neither Ray nor HTTP."""
