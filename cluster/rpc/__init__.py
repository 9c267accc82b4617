"""The messages between a gateway and a group's leader, and their connection."""
