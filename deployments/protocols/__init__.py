"""An adapter for each API."""
