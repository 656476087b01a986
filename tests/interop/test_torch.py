"""Torch tensors as operands, quantized tensors both ways, and custom operators under torch.ops."""

import ml_dtypes
import numpy as np
import pytest

import fastk as fk
from tests.layouts import assert_same
from tests.test_custom_ops import affine, mul4, row_sums, split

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
def test_opcheck(op):
    op.register_torch()
    op.register_torch()
    x, packet = torch.arange(6.0).reshape(3, 2).T, getattr(torch.ops.tests, op.__name__)
    results = packet(x)
    outs = dict(zip([each.name for each in op.schema.outputs], results if op is split else [results], strict=True))
    assert_same(np.asarray(results), np.asarray(op(x.numpy())))
    torch.library.opcheck(packet.default, (x,))
    torch.library.opcheck(packet.out, (x,), outs)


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
