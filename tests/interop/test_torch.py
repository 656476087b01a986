"""Torch tensors as operands, quantized tensors both ways, and custom operators under torch.ops."""

import ml_dtypes
import numpy as np
import pytest

import fastk as fk
from tests.layouts import assert_same
from tests.ops.test_custom_ops import affine, mul4, row_sums, run_cell, split

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.mark.parametrize("name", ["uint8", "int64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64"])
def test_operands_and_out_share_memory(name):
    x = torch.arange(6).reshape(2, 3).to(getattr(torch, name))
    out = torch.zeros(3, 2, dtype=x.dtype).T
    for _ in range(3):
        assert fk.add(x, x, out=out) is out
        assert_same(fk.from_torch(out), (2 * np.arange(6).reshape(2, 3)).astype(getattr(ml_dtypes, name, name)))
    assert fk.to_torch(fk.from_torch(x)).data_ptr() == x.data_ptr() and fk.to_torch(fk.from_torch(x)).dtype == x.dtype


def test_parameters_and_lazy_bits():
    z = torch.tensor([1 + 2j])
    for _ in range(2):
        assert fk.mul(z, 2) == 2 + 4j and fk.mul(z.conj(), 2) == 2 - 4j
        assert fk.mul(z.imag, 2) == 4 and fk.mul(z.conj().imag, 2) == -4
        assert fk.mul(torch.nn.Parameter(torch.ones(1)), 2) == 2
    with pytest.raises(fk.ValidationError, match="resolve_conj"):
        fk.mul(z, 2, out=z.conj())


def test_autograd_notices_a_write():
    x = torch.ones(3, requires_grad=True)
    for _ in range(3):
        y = x.exp()
        with torch.no_grad():
            fk.mul(y, 2, out=y)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            y.sum().backward()


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (lambda: torch.ones(2, device="meta"), "device meta"),
        (lambda: torch.ones(2).to_sparse(), "sparse"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.quint8), "from_torch"),
    ],
)
def test_refusals(tensor, message):
    with pytest.raises(fk.ValidationError, match=message):
        fk.abs(tensor())


@pytest.mark.parametrize("dtype", ["quint8", "qint8", "qint32"])
def test_quantized_tensors(dtype):
    x, dtype = torch.linspace(-3, 3, 24).reshape(4, 6), getattr(torch, dtype)
    channels = torch.quantize_per_channel(x, torch.tensor([0.5, 0.25, 0.125, 1]), torch.tensor([1, 2, 3, 4]), 0, dtype)
    for theirs in torch.quantize_per_tensor(x, 0.25, 9, dtype)[1:, ::2], channels:
        ours = fk.from_torch(theirs)
        assert_same(fk.dequantize(ours), theirs.dequantize().numpy())
        assert torch.equal(fk.to_torch(ours).dequantize(), theirs.dequantize())


@pytest.mark.parametrize("op", [mul4, affine, split, row_sums], ids=lambda op: op.__name__)
@pytest.mark.sampled(2)
def test_opcheck(op):
    op.register_torch()
    op.register_torch()
    x, packet = torch.arange(6.0).reshape(3, 2).T, getattr(torch.ops.tests, op.__name__)
    results = packet(x)
    outs = dict(zip([each.name for each in op.schema.outputs], results if op is split else [results], strict=True))
    assert_same(np.asarray(results), np.asarray(op(x.numpy())))
    torch.library.opcheck(packet.default, (x,))
    torch.library.opcheck(packet.out, (x,), outs)


def test_statistics_of_a_tensor_that_needs_a_gradient():
    x = torch.tensor([-1.0, 0.5, 3.0], requires_grad=True) * 2
    assert fk.histogram(x, 2, (x.min(), x.max())).tolist() == [2, 1]
    assert fk.Observer(method="minmax").update(x).result() == fk.calibrate(x) == fk.calibrate(x.tolist())


def test_a_tensor_as_the_index_of_a_qtensor():
    t = fk.QTensor(np.arange(8, dtype=np.uint8).reshape(2, 2, 2), fk.QuantizationInfo([1, 10], axis=1))
    for index in torch.tensor(1), torch.tensor([1]), torch.tensor([1, 0]):
        assert np.asarray(t[index]).tolist() == np.asarray(t)[index].tolist()


def test_two_bit_integers_widen():
    assert fk.to_torch(np.array([1, -2], ml_dtypes.int2)).tolist() == [1, -2]


@pytest.mark.parametrize(
    "write",
    [
        lambda y: fk.clamp(y, 0, 6, out=y),
        lambda y: fk.abs(np.ones(2, np.float32), out=y[:2]),
        lambda y: fk.minmax(np.ones((2, 3), np.float32), 0, out=(None, y)),
        lambda y: fk.fuse(lambda x: x + 1)(y, out=y),
        lambda y: mul4(y, output=y),
        lambda y: row_sums(np.ones((3, 2), np.float32), out=y),
        lambda y: torch.ops.tests.mul4.out(torch.ones(3), output=y),
        lambda y: torch.ops.tests.mul4.out(y, output=torch.ones(3)),
    ],
)
def test_a_write_that_would_spoil_a_gradient_is_refused(write):
    mul4.register_torch()
    y = torch.full((3,), 9.0, requires_grad=True) * 1
    with pytest.raises(fk.ValidationError, match="gradient"):
        write(y)
    assert y.tolist() == [9] * 3 and y._version == 0
    with torch.no_grad():
        write(y)


def test_differentiating_an_operator_is_an_error():
    mul4.register_torch()
    split.register_torch()
    w = torch.ones(3, requires_grad=True)
    for result, value in (torch.ops.tests.mul4(w), 4), (torch.ops.tests.split(x=w)[1], 2):
        assert result.tolist() == [value] * 3
        with pytest.raises(RuntimeError, match="has no gradient"):
            (result + w).sum().backward()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="has no gradient"):
        torch.ops.tests.mul4(torch.autograd.forward_ad.make_dual(torch.ones(3), torch.ones(3)))
    assert not torch.ops.tests.mul4(w.detach()).requires_grad


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("cls", [torch.Tensor, Subclass])
@pytest.mark.parametrize("size", [0, 4])
def test_calls_leave_a_tensor_resizable(dtype, cls, size):
    x = torch.ones(size, dtype=getattr(torch, dtype)).as_subclass(cls)
    fk.add(x, x), fk.sort(x), fk.calibrate(x), fk.TensorInfo.of(x), affine(x), fk.fuse(lambda y: y * x)(x)
    fk.QuantizationInfo(x, axis=0)
    assert x._version == 0
    fk.add(x, x, out=x)
    assert x.resize_(100)[:size].tolist() == [2] * size


def test_memory_that_stays_shared_cannot_move():
    for share in fk.from_torch, lambda x: fk.QTensor(x, fk.QuantizationInfo(1.0)):
        x = torch.ones(4, dtype=torch.uint8)
        share(x)
        assert not x.untyped_storage().resizable()


@pytest.mark.parametrize(
    "write",
    [
        lambda x, out: fk.abs(x[0], out=out),
        lambda x, out: fk.minmax(x, 0, out=(None, out)),
        lambda x, out: fk.fuse(lambda x: (x + 1, x))(x[0], out=(out, None)),
        lambda x, out: mul4(x[0], output=out),
        lambda x, out: row_sums(x, out=out),
    ],
)
def test_the_version_moves_only_with_a_write(write):
    out = torch.zeros(3)
    with pytest.raises(fk.ValidationError):
        write(np.ones((5, 5), np.float32), out)
    assert out._version == 0
    write(np.ones((3, 3), np.float32), out)
    assert out._version > 0 and out.all()


def test_tensors_without_memory():
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(3)
    for tensor in fake, torch._efficientzerotensor(3):
        with pytest.raises(fk.ValidationError):
            fk.abs(tensor)
    with pytest.raises(fk.ValidationError):
        torch.vmap(fk.abs)(torch.ones(2, 3))


@pytest.mark.parametrize("q", [(0.5, 3), ([0.5, 1, 2], [1, 2, 3], 0), ([0.5, 1, 2, 4, 8], 7, 1)])
@pytest.mark.parametrize("name", ["uint4", "int4"])
def test_four_bit_codes(name, q):
    codes = (np.arange(15).reshape(5, 3).T - 8 * (name == "int4")).astype(getattr(ml_dtypes, name))
    ours = fk.QTensor(codes, fk.QuantizationInfo(*q))
    theirs = fk.to_torch(ours)
    assert theirs.dtype == (torch.quint4x2 if name == "uint4" else torch.qint8)
    assert_same(theirs.dequantize().numpy(), fk.dequantize(ours))
    assert_same(fk.dequantize(fk.from_torch(theirs)), fk.dequantize(ours))
    assert fk.to_torch(codes).tolist() == codes.tolist()


def test_running_a_definition_again():
    x = torch.ones(2)
    run_cell("in_torch", "x * 2").register_torch()
    held = torch.ops.tests.in_torch
    assert held(x).tolist() == [2, 2]
    run_cell("in_torch", "x * 3")
    assert held(x).tolist() == held.out(x, out=torch.empty(2)).tolist() == [3, 3]
    run_cell("in_torch", "x * gain", ", float gain").register_torch()
    assert torch.ops.tests.in_torch(x, 5.0).tolist() == [5, 5]


class Model(torch.nn.Module):
    def forward(self, x):
        return torch.ops.tests.mul4(x) + 1


def test_export_with_a_dynamic_batch():
    mul4.register_torch()
    program = torch.export.export(Model(), (torch.ones(2, 3),), dynamic_shapes=({0: torch.export.Dim("batch")},))
    assert "tests.mul4" in str(program.graph)
    assert torch.equal(program.module()(torch.ones(5, 3)), torch.full((5, 3), 5.0))


@pytest.mark.full
def test_executorch_names_the_out_variant():
    exir = pytest.importorskip("executorch.exir")
    mul4.register_torch()
    program = exir.to_edge(torch.export.export(Model(), (torch.ones(2, 3),))).to_executorch()
    operators = program.executorch_program.execution_plan[0].operators
    assert ("tests::mul4", "out") in [(each.name, each.overload) for each in operators]
