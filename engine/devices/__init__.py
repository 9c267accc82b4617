"""What a rank computes on: its memory, its transfers, and the kernels that suit it."""
