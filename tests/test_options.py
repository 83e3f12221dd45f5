"""Options as people type them."""

import numpy as np
import pytest

from bisect_trt.errors import InputError
from bisect_trt.options import Options


@pytest.mark.parametrize(
    "given",
    [
        "in:0:1x3,mask:8",
        "'in:0':1x3,'mask':8",
        " in:0:1X3 , mask:8, ",
        "in:0:[1, 3],mask:[8]",
        "in:0:1,3,mask:8",
        ["in:0:1x3", "mask:8"],
        {"in:0": (1, 3), "mask": np.array([8])},
        {"in:0": "1x3", "mask": 8},
    ],
)
def test_a_profile_is_read_however_it_is_spelled(given):
    assert Options(min_shapes=given).min_shapes == {"in:0": (1, 3), "mask": (8,)}


def test_names_may_be_numbers_or_hold_commas_and_shapes_may_be_scalars():
    shapes = Options(opt_shapes="0:1x3,1:scalar,'a,b':2").opt_shapes
    assert shapes == {"0": (1, 3), "1": (), "a,b": (2,)}
    assert (Options(opt_shapes=shapes).opt_shapes, Options().opt_shapes) == (shapes, {})


def test_outputs_are_split_at_commas():
    assert Options(outputs=["a, b", "c", "a"]).outputs == ("a", "b", "c")
    assert Options(outputs="a,b").outputs == ("a", "b")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_shapes": "1x3"}, "--max-shapes '1x3' is not like"),
        ({"max_shapes": ""}, "is not like"),
        ({"max_shapes": "x:-1x3"}, "is not like"),
        ({"max_shapes": {"x": (1.5, 3)}}, "is not like"),
        ({"max_shapes": (1, 3)}, "is not like"),
        ({"max_shapes": "x:1,x:2"}, "two shapes"),
        ({"engine": __file__, "observed": "out.json"}, "not both"),
        ({"compile_options": "fast"}, "must be a dict"),
        ({"compile_options": {"min_block_size": 1}}, "need the backend torch-tensorrt"),
        ({"compile": "build"}, "module:function"),
        ({"compile": print, "backend": "emulator"}, "only one"),
    ],
)
def test_a_bad_option_is_refused(options, words):
    with pytest.raises(InputError, match=words):
        Options(**options)
