"""How a batch is shared out among a GPU's programs. It follows from the shape alone.

Tiles are not autotuned: autotuning reruns a kernel, which would count a batch twice.
"""

import math
from typing import NamedTuple

TILE_ELEMENTS = 1024  # larger tiles spill registers
ONE_PROGRAM_TILES = 8  # past this, a second launch is quicker
ONE_PROGRAM_FEATURES = 512
# Under one for each processor. Each program's merges are float64, in which a consumer card is slow.
FEWEST_PROGRAMS = 96
MOST_PROGRAMS = 1024
TILES_PER_PROGRAM = 8  # between those two, to spread what a program does only once
MERGE_BYTES = 8 << 20  # what all programs together may read of one another's moments
FOLD_ELEMENTS = 1 << 16


class Tiling(NamedTuple):
    """A program owns `cols` columns and walks over `tiles` tiles of `rows` samples.

    Narrow samples, such as channels-last pixels, are read `fold` to a row, so that loads are wide.
    """

    samples: int  # after folding
    fold: int
    rows: int
    cols: int
    blocks: int  # of columns
    parts: int  # of samples
    tiles: int

    @property
    def grid(self) -> tuple[int, int]:
        return self.blocks, self.parts


def in_one_program(samples: int, features: int) -> Tiling | None:
    """None for a batch that is too large.

    Only a program that sees every count knows, without a race, whether `until` has been reached.
    """
    cols = _power_of_two(features)
    if cols > ONE_PROGRAM_FEATURES or samples * cols > ONE_PROGRAM_TILES * TILE_ELEMENTS:
        return None
    return Tiling(samples, 1, TILE_ELEMENTS // cols, cols, 1, 1, ONE_PROGRAM_TILES)


def in_parts(samples: int, features: int, inner: int, mask_span: int | None) -> Tiling:
    """A folded row must not cross from one element of the mask to the next."""
    fold = math.gcd(mask_span or samples, 32)
    if inner > 1 or features >= 16 or fold < 16 or samples * features < FOLD_ELEMENTS:
        fold = 1
    width = features * fold
    if inner >= 32:  # neighbours in memory belong to one feature
        cols = 1
    elif width <= 32:
        cols = _power_of_two(width)
    else:
        cols = 16 if width <= 112 and 0 < width % 32 <= 16 else 32  # no half-empty last block
    return split(samples // fold, fold, TILE_ELEMENTS // cols, cols, _ceiling(width, cols))


def split(samples: int, fold: int, rows: int, cols: int, blocks: int) -> Tiling:
    all_tiles = _ceiling(samples, rows)
    programs = min(max(all_tiles * blocks // TILES_PER_PROGRAM, FEWEST_PROGRAMS), MOST_PROGRAMS)
    tiles = _ceiling(all_tiles, _ceiling(programs, blocks))
    return Tiling(samples, fold, rows, cols, blocks, _ceiling(all_tiles, tiles), tiles)


def may_repeat_merge(tiling: Tiling, features: int) -> bool:
    """Whether every program may merge all parts for itself, which saves a third launch."""
    merge_bytes = tiling.parts**2 * features * 4 * 8
    return tiling.fold == 1 and tiling.parts <= 2 * tiling.rows and merge_bytes <= MERGE_BYTES


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _ceiling(size: int, step: int) -> int:
    return -(-size // step)
