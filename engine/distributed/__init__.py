"""How the ranks of a replica divide a model, meet, and exchange results."""
