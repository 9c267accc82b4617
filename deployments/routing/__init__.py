"""Takes each request to a replica group, and to another if that one is lost."""
