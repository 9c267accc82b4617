"""A cluster in one thread: the real gateways, links, dispatchers and engines, on a fake clock."""
