"""ALiBi: each head's score falls in proportion to a key's distance."""


def alibi_slopes(heads: int) -> list[float]:
    """Heads past the largest power of two take the slopes between those of the first heads."""
    power = 1 << heads.bit_length() - 1
    between = [2 ** (-4 * (2 * head + 1) / power) for head in range(heads - power)]
    return [2 ** (-8 * (head + 1) / power) for head in range(power)] + between
