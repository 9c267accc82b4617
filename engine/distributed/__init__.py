"""How the ranks of a tensor-parallel group find each other and exchange their results."""
