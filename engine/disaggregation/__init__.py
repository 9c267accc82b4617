"""Has one replica compute a prompt, and move its blocks into another's prefix cache."""
