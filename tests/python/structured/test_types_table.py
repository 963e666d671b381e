"""docs/types.md lists exactly the combinations of types that work."""

import re
from pathlib import Path

import numpy as np
import pytest

import spmul
from places import assert_equal, get, tiled
from spmul._core.arrays import Type, type_of

PAGE = (Path(__file__).parents[3] / "docs/types.md").read_text()
TABLE = {
    type_of(weight): [type_of(name) for name in re.findall(r"`(\w+)`", results)]
    for weight, results in re.findall(r"^\| `(\w+)` \|(.*?)\|", PAGE, re.MULTILINE)
}


@pytest.mark.parametrize("weight", Type, ids=str)
def test_the_table(machine, weight):
    values = tiled([1, 0, 0, 1], 64, 128).astype(weight.numpy)
    if weight not in TABLE:
        with pytest.raises(spmul.DTypeError, match="expected fp16"):
            machine.pack(values)
        return
    w, x = machine.pack(values), machine.put(np.ones((8, 128)), weight.numpy)
    assert type_of(get(spmul.linear(x, w)).dtype) == TABLE[weight][0]
    for result in Type:
        if result in TABLE[weight]:
            assert_equal(spmul.linear(x, w, out_dtype=result), np.full((8, 64), 64))
        else:
            with pytest.raises(spmul.DTypeError, match="gives"):
                spmul.linear(x, w, out_dtype=result)
