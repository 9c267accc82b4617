"""On a Ray of its own, a gateway takes HTTP itself. Serve's proxy costs CPU for every token."""
