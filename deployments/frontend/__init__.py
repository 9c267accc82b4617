"""One API call, whatever its protocol: its key, its model and its replies."""
