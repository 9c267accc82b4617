"""The routes that operators read: probes, status and metrics."""
