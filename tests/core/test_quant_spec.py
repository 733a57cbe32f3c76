"""Naming formats, changing them exactly, and sharing their matrices among ranks."""

import pytest
import torch
from pydantic import ValidationError

import hal
from hal.formats.quant import variants
from hal.testing import sample_weights
from hal.vendor import Matrix


def matrix(quant, rows=150, columns=300, seed=0):
    spec = hal.ExpertsSpec(2, 1, columns, rows, "bfloat16", gated=False, quant=quant)
    return Matrix.find(sample_weights(spec, seed=seed), "w13", spec.quant)


def test_each_variant_has_a_name_that_gives_it_back():
    assert hal.QuantSpec("int4+int8+zero+g32") == hal.QuantSpec(
        "int4", group_size=32, zero_point=True, activations="int8"
    )
    for quant in variants():
        assert hal.QuantSpec(quant.name) == quant == hal.QuantSpec.model_validate_json(quant.model_dump_json())


@pytest.mark.parametrize(
    ("name", "problem"),
    [("int4+g16", "one of g32, g64, g128, zero"), ("int4+g32+g64", "already 32"), ("nvfp4+g32", "takes no group_size")],
)
def test_a_bad_name(name, problem):
    with pytest.raises(ValidationError, match=problem):
        hal.QuantSpec(name)


def test_an_int8_spec_dumps_as_it_did_when_verdicts_were_keyed_by_it():
    assert hal.LinearSpec(2, 2, "float32", quant="w8a8").model_dump()["quant"] == {"scheme": "w8a8", "smooth": False}


@pytest.mark.parametrize(
    ("source", "target"),
    [
        *[("fp8", "fp8_group"), ("fp8_row", "fp8_group+fp8"), ("fp8_tensor", "fp8_row"), ("fp8_tensor", "fp8")],
        *[("int4", "int4+g32+zero"), ("int4+zero", "int4+g64+zero"), ("nvfp4", "nvfp4+int8"), ("w8a16", "w8a8")],
    ],
)
def test_a_conversion_is_exact_and_builds(source, target):
    before = matrix(source)
    after = before.convert(hal.QuantSpec(target))
    assert torch.equal(after.decode(), before.decode()) and after.values is before.values
    spec = hal.LinearSpec(300, 150, "bfloat16", quant=target)
    hal.get_backend("reference").with_kernel("portable").build(spec, **after.expert(1).named("weight"))


@pytest.mark.parametrize(
    ("source", "target"),
    [("fp8_group", "fp8"), ("fp8", "fp8_row"), ("mxfp8", "fp8_group"), ("int4+zero", "int4"), ("mxfp4", "nvfp4")],
)
def test_an_inexact_conversion_is_refused(source, target):
    with pytest.raises(hal.InvalidInput, match=f"cannot be converted exactly to {target}"):
        matrix(source).convert(hal.QuantSpec(target))


@pytest.mark.parametrize(("name", "problem"), [("fp8", "a multiple of 128"), ("fp8_tensor", "convert them to fp8_row")])
def test_rows_that_share_scales_are_joined_and_cut_in_the_finer_format(name, problem):
    gate, up = matrix(name), matrix(name, seed=1)
    with pytest.raises(hal.InvalidInput, match=problem):
        Matrix.join([gate, up])
    finer = hal.QuantSpec(name).finer()
    with pytest.raises(hal.InvalidInput, match="another format"):
        Matrix.join([gate.convert(finer), up])
    joined = Matrix.join([gate.convert(finer), up.convert(finer).rows(7, 140)])
    assert torch.equal(joined.decode(), torch.cat([gate.decode(), up.decode()[:, 7:140]], 1))


def test_shards_that_would_cut_a_block_are_refused_with_the_sizes_that_work():
    for name, size, ranks in [("fp8", 768, 6), ("fp8", 2880, 1), ("fp8_row", 50, 4), ("mxfp4", 2880, 2)]:
        hal.QuantSpec(name).check_shards("w2", size, ranks)
    with pytest.raises(hal.InvalidInput, match=r"768 inputs of w2 inside fp8's blocks of 128; .* of 1, 2, 3, 6$"):
        hal.QuantSpec("fp8").check_shards("w2", 768, 4)
    with pytest.raises(hal.InvalidInput, match=r"tp_size of 1$"):
        hal.QuantSpec("int4").check_shards("w2", 2880, 2)
