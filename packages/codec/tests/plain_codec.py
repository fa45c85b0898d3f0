"""The mask language in plain recursive Python: the yardstick for the tests and the benchmark. It shares no code."""

import itertools

import numpy as np

OPEN, CLOSE, BG, FG, BAR, NEWLINE, STAR, ZERO = 1, 2, 3, 4, 20, 21, 22, 23
VALID, DEPTH_OVERFLOW, DIMENSION_MISMATCH, GRAMMAR_FAILURE, TRUNCATED = range(5)


class Ungrammatical(Exception):
    pass


class Parser:
    def __init__(self, codec, body):
        self.codec, self.body, self.at, self.status = codec, body, 0, VALID

    def take(self):
        self.at += 1
        return self.body[self.at - 1]

    def node(self, block):
        """Reads a tree into `block`, which is None below a leaf."""
        symbol = self.take()
        if not BG <= symbol < BAR:
            raise Ungrammatical
        if symbol == BG:
            return
        if symbol == FG:
            if block is not None:
                block[:] = True
            return
        half = 0 if block is None else len(block) // 2
        if block is not None and half == 0:
            block[:] = True
            self.status = max(self.status, DEPTH_OVERFLOW)
        for quadrant in range(4):
            if symbol - FG & 8 >> quadrant:
                top, left = quadrant // 2 * half, quadrant % 2 * half
                if self.codec.compact and half == 1:
                    block[top, left] = True
                else:
                    self.node(block[top : top + half, left : left + half] if half else None)

    def count(self):
        if self.body[self.at] != STAR:
            return 1
        self.take()
        digits = ""
        while ZERO <= self.body[self.at] < ZERO + 10:
            digits += str(self.take() - ZERO)
        if digits in ("", "1") or digits[0] == "0":
            raise Ungrammatical
        return int(digits)

    def mask(self, leaves):
        side, rows, columns = 32 // self.codec.leaf, self.codec.height // 32, self.codec.width // 32
        row = column = 0
        while True:
            tile = np.zeros((side, side), bool)
            self.node(tile)
            end = column + self.count()
            if row < rows and tile.any():
                for at in range(column, min(end, columns)):
                    leaves[row * side : (row + 1) * side, at * side : (at + 1) * side] = tile
            column, separator = end, self.take()
            if separator == BAR:
                continue
            if separator not in (NEWLINE, CLOSE):
                raise Ungrammatical
            if column != columns or (separator == CLOSE and row != rows - 1):
                self.status = DIMENSION_MISMATCH
            if separator == CLOSE:
                return leaves, self.status
            row, column = row + 1, 0


def decode_leaves(codec, symbols):
    empty = np.zeros((codec.height // codec.leaf, codec.width // codec.leaf), bool)
    opens, closes = symbols.count(OPEN), symbols.count(CLOSE)
    if (opens, closes) == (1, 0):
        return empty, TRUNCATED
    if (opens, closes) != (1, 1) or symbols.index(CLOSE) < symbols.index(OPEN):
        return empty, GRAMMAR_FAILURE
    try:
        return Parser(codec, symbols[symbols.index(OPEN) + 1 :]).mask(empty.copy())
    except Ungrammatical:
        return empty, GRAMMAR_FAILURE


def decode(codec, symbols):
    leaves, status = decode_leaves(codec, symbols)
    return leaves.repeat(codec.leaf, 1).repeat(codec.leaf, 0), status


def gated_tversky(status, hits, predicted, true, alpha=0.3, beta=0.7):
    index = hits / (hits + alpha * (predicted - hits) + beta * (true - hits)) if hits else predicted == true == 0
    return (1, 0.5, 0.5, 0, 0)[status] * index


def mask_reward(codec, symbols, truth):
    mask, status = decode(codec, symbols)
    return gated_tversky(status, np.count_nonzero(mask & truth), np.count_nonzero(mask), np.count_nonzero(truth))


def leaf_reward(codec, symbols, counts):
    leaves, status = decode_leaves(codec, symbols)
    return gated_tversky(status, counts[leaves].sum(), np.count_nonzero(leaves) * codec.leaf**2, counts.sum())


def spell_tree(block, compact):
    if block.all():
        return [FG]
    half = len(block) // 2
    children = [block[top : top + half, left : left + half] for top in (0, half) for left in (0, half)]
    present = [child.any() for child in children]
    symbols = [FG + sum(8 >> quadrant for quadrant in range(4) if present[quadrant])]
    if not (compact and half == 1):
        for child in itertools.compress(children, present):
            symbols += spell_tree(child, compact)
    return symbols


def encode(codec, mask):
    leaf, side = codec.leaf, 32 // codec.leaf
    counts = mask.reshape(-1, leaf, codec.width).sum(1, dtype=np.int16).reshape(-1, codec.width // leaf, leaf).sum(2)
    leaves = counts >= max(1, codec.min_cover * leaf**2)
    symbols = [OPEN]
    for top in range(0, len(leaves), side):
        tiles = (leaves[top : top + side, left : left + side] for left in range(0, leaves.shape[1], side))
        trees = [spell_tree(tile, codec.compact) if tile.any() else [BG] for tile in tiles]
        for tree, run in itertools.groupby(trees) if codec.runs else ((tree, [tree]) for tree in trees):
            count = len(list(run))
            symbols += [*tree, *([STAR, *(ZERO + int(digit) for digit in str(count))] if count > 1 else []), BAR]
        symbols[-1] = NEWLINE
    return [*symbols[:-1], CLOSE]
