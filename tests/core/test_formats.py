"""What holds for every weight format, and that a format of another kind needs nothing but its own description."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import hal
from hal.formats.format import Grid, WeightFormat
from hal.formats.quant import QUANT_OPTIONS
from hal.formats.registry import FORMATS
from hal.ops.experts.portable import PortableExperts
from hal.ops.linear.portable import PortableLinear
from hal.testing import compare_samples, run_sample, sample_weights
from hal.vendor import Matrix, Plugin, Target, all_options, one_of


class Nibbles(WeightFormat):
    """Two codes a byte, a scale for each block of 4 x 8, a zero point of 8 for each group, and a factor a row."""

    def encode(self, weight, encoding):
        rows, columns = weight.shape
        factor = weight.abs().amax(1).clamp(min=1e-9)
        weight /= factor[:, None]
        padded = torch.nn.functional.pad(weight.abs(), (0, -columns % 8, 0, -rows % 4))
        scale = padded.unflatten(1, (-1, 8)).unflatten(0, (-1, 4)).amax((1, 3)).clamp(min=1e-9) / 7
        codes = ((weight / spread(scale, 4, weight.shape)).round() + 8).to(torch.uint8)
        zero = torch.full((rows, scale.shape[1]), 8, dtype=torch.uint8)
        return {"values": codes[:, ::2] | codes[:, 1::2] << 4, "scale": scale, "zero": zero, "factor": factor}

    def decode(self, matrix):
        parts = matrix.parts
        codes = torch.stack([matrix.values & 15, matrix.values >> 4], -1).flatten(-2).float()
        centred = codes - spread(parts["zero"], 1, codes.shape)
        return centred * spread(parts["scale"], 4, codes.shape) * parts["factor"][..., None]

    def sample(self, role, noise, columns):
        if role in ("values", "zero"):
            return (noise.sigmoid() * (255 if role == "values" else 15)).to(torch.uint8)
        return (noise / 4).exp() * (columns**-0.5 / 4 if role == "scale" else 1)


def spread(grid, rows, shape):
    return grid.repeat_interleave(rows, -2).repeat_interleave(8, -1)[..., : shape[-2], : shape[-1]]


GRIDS = {"values": Grid(1, 2, torch.uint8), "scale": Grid(4, 8), "zero": Grid(1, 8, torch.uint8)}
NIBBLES = Nibbles("nibbles", GRIDS | {"factor": Grid(1, None)}, revision=2)
NAMES = [*FORMATS, NIBBLES.name]


@pytest.fixture(autouse=True, scope="module")
def _with_nibbles():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(FORMATS, NIBBLES.name, NIBBLES)
        yield


class Decoding(Plugin):
    """The portable kernels, whose own claims were made before the format above was listed."""

    def kernels(self, target):
        kernels = (PortableLinear, PortableExperts)
        offers = [kernel.declare("decoding", all_options(kernel.spec_type), graph="any") for kernel in kernels]
        for offer in offers:
            offer.claims.limits["quant"] = one_of(*NAMES)
        return offers


@pytest.fixture
def decoding():
    return hal.Backend("decoding", Decoding(), Target("cpu", "any"))


def sample_matrix(name, row_blocks, column_blocks):
    """With a short last block in each direction."""
    empty = Matrix(FORMATS[name], {})
    rows, columns = row_blocks * empty.format.block("rows") + 1, column_blocks * empty.format.block("columns") + 2
    spec = hal.LinearSpec(columns, rows, "float32", has_bias=True, quant=name)
    return Matrix.find(sample_weights(spec), "weight", spec.quant, bias="bias")


def test_the_quant_option_lists_every_format_at_its_revision():
    option = QUANT_OPTIONS["quant"]
    listed = {name: option.revision_of(name) for name in option.choices if name}
    assert listed == {name: each.revision for name, each in FORMATS.items() if each is not NIBBLES}


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=10)
@given(row_blocks=st.integers(0, 3), column_blocks=st.integers(0, 3))
def test_cuts_and_joins_keep_the_weights(name, row_blocks, column_blocks):
    matrix = sample_matrix(name, 3, 3)
    weights, (rows, columns) = matrix.decode(), matrix.shape
    row, column = row_blocks * matrix.format.block("rows"), column_blocks * matrix.format.block("columns")
    assert torch.equal(matrix.rows(row, rows).columns(column, columns).decode(), weights[row:, column:])
    assert torch.equal(matrix.rows(0, row).columns(0, column).decode(), weights[:row, :column])
    if name == "fp8_tensor":
        matrix = matrix.convert(hal.QuantSpec(name).finer())
    joined = Matrix.join([matrix.rows(0, row), matrix.rows(row, rows)])
    torch.testing.assert_close(joined.named("weight"), matrix.named("weight"), rtol=0, atol=0)


def test_a_cut_or_join_inside_a_block_is_refused():
    matrix = sample_matrix("nibbles", 2, 2)
    with pytest.raises(hal.InvalidInput, match="after 6 columns; expected a multiple of 8"):
        matrix.columns(0, 6)
    with pytest.raises(hal.InvalidInput, match="after 9 rows; expected a multiple of 4"):
        Matrix.join([matrix, matrix])
    with pytest.raises(hal.InvalidInput, match="weight has 7 columns; nibbles expects a multiple of 2"):
        hal.LinearSpec(7, 4, "float32", quant="nibbles").tensors()


@pytest.mark.parametrize("name", NAMES)
def test_a_product_in_pieces_is_the_product_with_the_decoded_weights(name, monkeypatch):
    matrix = sample_matrix(name, 5, 4)
    monkeypatch.setattr("hal.formats.matrix.PIECE_ELEMENTS", 2 * matrix.format.block("rows") * matrix.shape[1])
    assert [piece.shape[0] // matrix.format.block("rows") for piece in matrix._pieces()][:2] == [2, 2]
    x = torch.randn(3, matrix.shape[1], generator=torch.Generator().manual_seed(0))
    expected = x @ matrix.decode().T + matrix.parts["bias"]
    allowed = 1e-5 + 4 * matrix.format.rounding_unit
    torch.testing.assert_close(matrix.project(x), expected, rtol=allowed, atol=allowed)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("capture", [False, True])
def test_quantised_experts_run_as_their_decoded_weights_do(decoding, name, capture):
    plain = hal.ExpertsSpec(3, 2, 36, 18, "float32", has_bias=True, capture=capture)
    spec, floats = plain.replace(quant=name), sample_weights(plain)
    tensors = hal.quantize(spec, floats)
    decoded = {key: Matrix.find(tensors, key, spec.quant).decode() for key in ("w13", "w2")}
    assert all((decoded[key] - floats[key]).norm() < 0.15 * floats[key].norm() for key in decoded)

    op = decoding.build(spec, **tensors)
    torch.testing.assert_close(op.weights(), tensors, rtol=0, atol=0)
    x = torch.randn(4, 36, generator=torch.Generator().manual_seed(0))
    inputs = x, torch.full((4, 2), 0.5), torch.tensor([[0, 1], [2, 0], [1, 2], [2, 2]])
    found = hal.GraphRunner(decoding, op, [6])(*inputs) if capture else op(*inputs)
    expected = hal.get_backend("reference").build(plain, **floats | decoded)(*inputs)
    allowed = 1e-5 + 8 * FORMATS[name].rounding_unit
    torch.testing.assert_close(found, expected, rtol=allowed, atol=allowed)


def test_a_released_kernel_declines_a_later_format():
    claims = PortableLinear.declare("old", all_options(hal.LinearSpec)).claims
    spec = hal.LinearSpec(8, 4, "float32", quant="nibbles")
    assert claims.objections(spec) == ["quant is nibbles; supported: None, w8a8, w8a16"]


class LargestFloats(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        if isinstance(out, torch.Tensor) and out.is_floating_point() and not func.is_view:
            self.elements = max(self.elements, out.numel())
        return out


@pytest.mark.parametrize("name", ["fp8", "mxfp4", "int4+zero"])
@pytest.mark.parametrize("capture", [False, True])
def test_neither_quantising_nor_the_portable_tier_widens_more_than_a_piece(name, capture, monkeypatch):
    piece, reference = 128 * 256, hal.get_backend("reference")
    for limit in ("formats.matrix.PIECE_ELEMENTS", "ops.quantize._CPU_PIECE_ELEMENTS"):
        monkeypatch.setattr(f"hal.{limit}", piece)
    plain = hal.ExpertsSpec(4, 1, 256, 256, "bfloat16")
    spec, floats = plain.replace(quant=name), sample_weights(plain)
    monkeypatch.setattr("hal.ops.experts.portable.CHUNK_ELEMENTS", piece)
    with LargestFloats() as largest:
        tensors = hal.quantize(spec, floats)
        op = reference.with_kernel("portable").build(spec.replace(capture=capture), **tensors)
        found = run_sample(op, 6)
    assert largest.elements == piece
    assert op.weights()["w13"].data_ptr() == tensors["w13"].data_ptr()
    assert compare_samples(spec, found, run_sample(reference.build(spec, **tensors), 6)) is None
