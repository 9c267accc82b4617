"""A replica group: its rank actors, and where Ray places them."""
