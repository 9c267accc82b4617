"""The gateway's HTTP server, its middleware, and bodies in and out."""
