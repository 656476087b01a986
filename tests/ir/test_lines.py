"""Byte-to-byte arithmetic that runs as a line has the bits of its definition."""

import numpy as np
import pytest

from fastk.ir.lane import U8
from fastk.ir.lines import line_of
from fastk.ir.vec import Vec
from fastk.runtime import tables

CODES = np.arange(256, dtype=np.uint8)


@pytest.mark.parametrize(("source", "result"), [("uint8", "uint8"), ("int8", "uint8"), ("int8", "int8")])
def test_a_line_gives_every_entry(rng, source, result):
    found, limits = 0, np.iinfo(result)
    for turn in range(120):
        slope = rng.choice([-1, 1]) * (2 ** rng.uniform(-4, 4) if turn % 2 else rng.integers(1, 40) / 10)
        values = np.rint(CODES.view(source) * slope + rng.integers(-50, 50))
        table = values.clip(limits.min + turn % 7, limits.max - turn % 5).astype(result).view(np.uint8)
        if line := line_of(table):
            found += 1
            assert tables.evaluated(line(Vec.load(0, U8)), CODES).tolist() == table.tolist()
    assert found > 60


def test_curves_are_no_lines(rng):
    for table in np.uint8(np.sqrt(CODES) * 15), rng.permutation(CODES), CODES * 0, np.uint8(CODES + (CODES == 99)):
        assert line_of(table) is None
