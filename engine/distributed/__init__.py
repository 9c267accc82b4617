"""How the ranks of a tensor-parallel group divide a model, meet, and exchange results."""
