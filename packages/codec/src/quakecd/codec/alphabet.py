"""The symbols of the mask language, and the verdicts on a sequence of them."""

import enum

TILE = 32
"""The side of a tile in pixels: what one visual token covers in the paper's model."""

TOKENS = ("<seg>", "</seg>", "<BG>", "<FG>", *(f"<Q{bits:04b}>" for bits in range(1, 16)))
"""The 19 tokens that a tokenizer must be given. Separators and digits are the tokenizer's own."""

SPELLINGS = ("\ufffd", *TOKENS, "|", "\n", "*", *"0123456789", "\ufffd")
"""The text of each symbol. The first is padding and the last is any foreign token."""

PAD, OPEN, CLOSE, BG, FG = range(5)
BAR, NEWLINE, STAR, ZERO = range(20, 24)  # Before these, <Qabcd> is FG + 0bABCD; after them, digit n is ZERO + n.
FOREIGN = 33
SIZE = len(SPELLINGS)


class Status(enum.IntEnum):
    """What decoding found. Where several apply, the largest is reported."""

    VALID = 0
    DEPTH_OVERFLOW = 1
    """A leaf was split. It is filled."""
    DIMENSION_MISMATCH = 2
    """Too many or too few tiles. Each row is cropped, or padded with background."""
    GRAMMAR_FAILURE = 3
    """Anything else that does not parse. The mask is empty."""
    TRUNCATED = 4
    """The mask was opened and never closed. The mask is empty."""
