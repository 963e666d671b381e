"""What a model folder's config says of its layers."""

import json

import numpy as np
import pytest

from spmul import FormatError
from spmul._io import model_folder
from spmul._io.model_folder import Form

LAYERS = {
    "a": Form(64),
    "b": Form(64, quantize="int8"),
    "c": Form(70, bits=4, group_size=32),
    "d": Form(64),
    "e": Form(64, bits=8),
}


def test_a_config_gives_back_its_layers(tmp_path):
    assert model_folder.read(tmp_path) == {}
    description = model_folder.describe(LAYERS)
    assert description["groups"][0] == {"in_features": 64, "layers": ["a", "d"]}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": description}))
    assert model_folder.read(tmp_path) == LAYERS


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "version 3.*install a later one"),
        ({"groups": None}, "expected a list"),
        ({"groups": [{"in_features": 8, "zero_points": True, "layers": []}]}, "zero_points"),
        ({"groups": [{"in_features": 8, "bits": 3, "layers": []}]}, "bits is 3"),
        ({"groups": [{"in_features": 8, "quantize": "int4", "layers": []}]}, "quantize is 'int4'"),
        ({"groups": [{"in_features": 8, "layers": "a"}]}, "list of names"),
        ({"groups": [{"in_features": size, "layers": ["a"]} for size in (8, 16)]}, "two groups"),
    ],
)
def test_a_config_that_is_not_understood_is_refused(change, message):
    with pytest.raises(FormatError, match=message):
        model_folder.parse(model_folder.describe(LAYERS) | change)


def test_the_stored_weight_never_has_the_dense_shape():
    for inputs in range(model_folder.MIN_INPUTS, 20):
        for form in (Form(inputs), Form(inputs, bits=4), Form(inputs, bits=8), Form(inputs, quantize="int8")):
            for outputs in range(1, 20):
                assert form.parts(outputs)["weight"][1] not in ((outputs, inputs), (inputs, outputs))


def test_tensors_are_checked_against_their_form():
    tensors = {"c.weight": np.zeros((5, 18), np.uint8), "c.bitmask": np.zeros((5, 9), np.uint8)}
    with pytest.raises(FormatError, match="weight_scale' is missing"):
        LAYERS["c"].check("c", tensors)
    assert LAYERS["c"].check("c", tensors | {"c.weight_scale": np.zeros((5, 3), np.float16)}) == 5
    with pytest.raises(FormatError, match=r"expected \[5, 3\]"):
        LAYERS["c"].check("c", tensors | {"c.weight_scale": np.zeros((5, 1), np.float16)})
