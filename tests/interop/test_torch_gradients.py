"""`fake_quantize` and custom operators under autograd, `torch.compile` and `torch.export`."""

import re

import ml_dtypes
import numpy as np
import pytest

import fastk as fk
from tests import processes, samples
from tests.layouts import assert_same

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

Info = fk.QuantizationInfo
QUARTERS = fk.register_format(
    "quarters", 6, lambda bits: (bits - 32) / 4, lambda x: round(min(max(4 * x, -32), 31)) + 32
)
TARGETS = {
    "tensor": Info(0.01, 100),
    "channels": Info(np.linspace(0.01, 0.02, 64), 3, axis=1, dtype=np.int8),
    "blocks": Info(np.full((4, 2), 0.25), axis=1, block_size=32, dtype=ml_dtypes.int4),
    "float codes": Info(0.004, dtype=ml_dtypes.float8_e4m3fn),
    "mxfp4": "mxfp4",
    "gguf": fk.get_scheme("q4_0"),
    "own scheme": fk.Scheme("uint3", 16, np.float16, zero_point=True),
    "listed": fk.Scheme([-1, 0, 0.5, 1], 16),
    "own format in blocks": fk.Scheme(QUARTERS, 32),
    "float8": torch.float8_e5m2,
    "ml_dtypes": ml_dtypes.float8_e4m3fn,
    "posit": fk.posit(8),
    "own format": QUARTERS,
}


class Layer(torch.nn.Module):
    def __init__(self, q, **options):
        super().__init__()
        self.q, self.options = q, options

    def forward(self, x):
        return fk.fake_quantize(x * 2, self.q, **self.options)


@pytest.fixture
def x(rng):
    torch.compiler.reset()
    return torch.from_numpy(rng.standard_normal((4, 64), np.float32)).requires_grad_()


def with_gradient(function, x):
    result = function(x)
    weights = torch.linspace(1, 2, result.numel(), dtype=x.dtype).reshape(result.shape)
    return result.detach(), *torch.autograd.grad(result, x, weights)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("axis", [None, 0, -1])
def test_learned_parameters_get_pytorchs_gradients(x, axis):
    count = 1 if axis is None else x.shape[axis]
    scale, zero_point = torch.linspace(0.2, 0.1, count), torch.linspace(5.3, 17, count)
    inputs, weights = (x, scale.requires_grad_(), zero_point.requires_grad_()), torch.rand_like(x)
    ours = fk.fake_quantize(x, Info(scale, zero_point, axis), "uint4").mul_(2)
    if axis is None:
        theirs = torch._fake_quantize_learnable_per_tensor_affine(*inputs, 0, 15, 1.0) * 2
    else:
        theirs = torch._fake_quantize_learnable_per_channel_affine(*inputs, axis % 2, 0, 15, 1.0) * 2
    torch.testing.assert_close(*[(each, *torch.autograd.grad(each, inputs, weights)) for each in (ours, theirs)])


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_scale_is_learned_in_ragged_blocks(compiled):
    x, logarithm = torch.tensor([[0.3, 9.0, -0.8]]), torch.zeros(1, 2, requires_grad=True)

    def loss(x, q):
        return fk.fake_quantize(x, q).sum()

    run = torch.compile(loss, backend="eager") if compiled else loss
    for step in range(2):
        (gradient,) = torch.autograd.grad(run(x, Info(logarithm.exp(), 0, 1, 2, "int4")), logarithm)
        torch.testing.assert_close(gradient, torch.tensor([[[6.7, -0.2]], [[-1.3, 0.8]]][step]))
        logarithm.data += np.log(2)


@pytest.mark.full
def test_importance_is_an_operand_of_the_graph(x):
    run = torch.compile(lambda x, w: fk.fake_quantize(x, "q4_0", importance=w), backend="aot_eager", fullgraph=True)
    for w in torch.rand(2, 64) ** 4:
        expected = with_gradient(lambda x, w=w: fk.fake_quantize(x, "q4_0", importance=w), x)
        assert_equal(with_gradient(lambda x, w=w: run(x, w), x), expected)


def test_learned_parameters_are_never_stale(x):
    scale = torch.tensor(0.5, requires_grad=True)
    q = Info(scale)
    with pytest.raises(fk.ValidationError, match="out cannot carry"):
        fk.fake_quantize(x.detach(), q, out=torch.empty_like(x))
    scale.data *= 2
    with pytest.raises(fk.ValidationError, match="in each step"):
        fk.fake_quantize(x, q)


@pytest.mark.parametrize(("dtype", "low", "high"), [(np.uint8, 0, 255), (np.int8, -128, 127), (ml_dtypes.int4, -8, 7)])
def test_the_gradient_is_pytorchs(rng, dtype, low, high):
    """With scales that are powers of two, PyTorch's reciprocal is exact too."""
    ends = np.float32([low - 3.5, high - 2.5]) / 4
    near_ends = (ends.view(np.int32)[:, None] + np.arange(-2, 3, dtype=np.int32)).view(np.float32).ravel()
    x = torch.from_numpy(np.concatenate([near_ends, samples.near_ties(rng, 0.25, 990)])).requires_grad_()
    assert_equal(
        with_gradient(lambda x: fk.fake_quantize(x, Info(0.25, 3), dtype), x),
        with_gradient(lambda x: torch.fake_quantize_per_tensor_affine(x, 0.25, 3, low, high), x),
    )
    scales, points = 2.0 ** torch.arange(-5, 5), torch.arange(10, dtype=torch.int32) % 7
    assert_equal(
        with_gradient(lambda x: fk.fake_quantize(x.view(-1, 10).T, Info(scales, points, 0), dtype), x),
        with_gradient(
            lambda x: torch.fake_quantize_per_channel_affine(x.view(-1, 10).T, scales, points, 0, low, high), x
        ),
    )


@pytest.mark.parametrize("q", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.full)])
@pytest.mark.sampled(6)
def test_values_are_those_of_arrays(x, q, dtype):
    x = x.detach().to(dtype).T.contiguous().T
    expected = fk.fake_quantize(fk.from_torch(x), q)
    assert_same(fk.from_torch(fk.fake_quantize(x, q)), expected)
    values, gradient = with_gradient(lambda x: fk.fake_quantize(x, q), x.requires_grad_())
    assert_same(fk.from_torch(values), expected)
    assert gradient.all() == (not isinstance(q, Info)) and gradient.any()


def test_the_gradient_ends_with_the_codes():
    x = torch.tensor([-0.6, -0.4, 255.4, 255.6, 448, 449, torch.inf, torch.nan], requires_grad=True)
    for arguments, options, expected in [
        ((Info(1),), {}, [0, 1, 1, 0, 0, 0, 0, 0]),
        ((Info(1),), {"rounding": "floor"}, [0, 0, 1, 1, 0, 0, 0, 0]),
        ((Info(1), np.int32), {}, [1, 1, 1, 1, 1, 1, 0, 0]),
        ((Info(1), ml_dtypes.float8_e4m3fn), {}, [1, 1, 1, 1, 1, 0, 0, 0]),
    ]:
        (gradient,) = torch.autograd.grad(fk.fake_quantize(x, *arguments, **options).sum(), x)
        assert gradient.tolist() == expected


def test_other_uses_of_autograd(x):
    q = Info(0.01, 100)
    mask = with_gradient(lambda x: fk.fake_quantize(x, q), x)[1] != 0
    (first,) = torch.autograd.grad((fk.fake_quantize(x, q) ** 2).sum(), x, create_graph=True)
    assert_equal(torch.autograd.grad(first.sum(), x)[0], 2.0 * mask)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x.detach(), torch.ones_like(x))
        assert_equal(torch.autograd.forward_ad.unpack_dual(fk.fake_quantize(dual, q)).tangent, 1.0 * mask)
    assert_equal(torch.autograd.grad(fk.fake_quantize(x, q).mul_(3).sum(), x)[0], 3.0 * mask)
    assert_equal(torch.func.grad(lambda x: fk.fake_quantize(x, q).sum())(x), 1.0 * mask)
    assert_equal(torch.vmap(lambda row: fk.fake_quantize(row, q))(x), fk.fake_quantize(x, q))


def test_odd_tensors():
    q = Info(2)
    assert_equal(fk.fake_quantize(torch.tensor([3, 999]), q), torch.tensor([4.0, 510]))
    for shape in (), (0, 3):
        x = torch.ones(shape, dtype=torch.float64, requires_grad=True)
        assert_equal(with_gradient(lambda x: fk.fake_quantize(3 * x, q), x), (4 * x, 3 * x))
    assert fk.fake_quantize(torch.empty(3, device="meta"), q).is_meta


def test_out(x):
    out = torch.zeros(4, 64)
    with pytest.raises(fk.ValidationError, match="gradient"):
        fk.fake_quantize(x, "mxfp4", out=out)
    assert fk.fake_quantize(x.detach(), "mxfp4", out=out) is out
    assert_equal(out, fk.fake_quantize(x, "mxfp4"))


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.full)])
def test_stochastic_rounding_follows_pytorchs_generator(x, compiled):
    def twice(x, seed):
        return [fk.fake_quantize(x, TARGETS["tensor"], rounding="stochastic", seed=seed) for _ in range(2)]

    function, runs = torch.compile(twice, fullgraph=True, backend="aot_eager") if compiled else twice, []
    for _ in range(2):
        torch.manual_seed(0)
        runs.append(function(x, None))
    assert_equal(*runs)
    assert not torch.equal(*runs[0])
    for seed in range(3):
        expected = fk.fake_quantize(fk.from_torch(x), TARGETS["tensor"], rounding="stochastic", seed=seed)
        assert_same(fk.from_torch(function(x, seed)[1]), expected)


@pytest.mark.parametrize(
    "q", [pytest.param(q, id=name, marks=[pytest.mark.full] * (name != "channels")) for name, q in TARGETS.items()]
)
def test_compile_and_export(x, q):
    layer = Layer(q)
    expected = with_gradient(layer, x)
    assert_equal(with_gradient(torch.compile(layer, fullgraph=True, backend="aot_eager"), x), expected)
    program = torch.export.export(layer, (x,))
    assert_equal(with_gradient(program.module(), x), expected)
    (call,) = [node for node in program.graph.nodes if node.target is torch.ops.fastk.fake_quantize.default]
    torch.library.opcheck(call.target, (x, *call.args[1:]), test_utils=("test_schema", "test_faketensor"))


@pytest.mark.full
def test_a_compiled_function_follows_its_target_and_options(x):
    def several(x, q, method, scale):
        own = fk.Scheme("int4", 16), fk.posit(8), fk.posit(6, 1), fk.get_scheme("nf4"), fk.get_format("quarters")
        return [
            fk.fake_quantize(x, q, rounding=fk.RoundingPolicy.FLOOR),
            fk.fake_quantize(x, "nvfp4", method=method, tensor_scale=scale),
            *[fk.fake_quantize(x, each) for each in own],
        ]

    compiled = torch.compile(several, fullgraph=True, backend="aot_eager")
    for arguments in (Info(0.5), "mse", 0.1), (Info(0.25), "mse", 0.01), ("int4", "minmax", 0.02):
        assert_equal(compiled(x, *arguments), several(x, *arguments))


@pytest.mark.full
@pytest.mark.parametrize("name", ["channels", "mxfp4"])
def test_inductor_with_dynamic_shapes(x, name):
    layer = Layer(TARGETS[name])
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for part in x, x[:3], x.T.contiguous().T:
        assert_equal(with_gradient(compiled, part), with_gradient(layer, part))


@pytest.mark.full
def test_the_first_use_is_inside_the_compiler():
    code = """
        import torch, fastk as fk
        rounded = torch.compile(lambda x: fk.fake_quantize(x, fk.posit(8)), fullgraph=True, backend="aot_eager")
        assert rounded(x := torch.tensor([0.1])).item() == rounded(torch.nn.Parameter(x)).item() == 0.1015625
    """
    processes.script(code)


@pytest.mark.full
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_runs_in_another_process(x, tmp_path, strict):
    model = torch.nn.Sequential(*[Layer(TARGETS[name]) for name in ("own scheme", "channels", "posit")])
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},), strict=strict)
    torch.export.save(program, tmp_path / "model.pt2")
    code = f"""
        import torch, fastk.interop.torch_quantization
        print(torch.export.load({str(tmp_path / "model.pt2")!r}).module()(torch.full((3, 64), 0.3)).tolist())
    """
    assert processes.script(code).strip() == str(model(torch.full((3, 64), 0.3)).tolist())


@fk.custom_op("tests::gated.out(Tensor x, Tensor? gate=None, float by=2, *, Tensor(a!) out) -> Tensor(a!)")
def gated(x, gate, by):
    return x * x * by if gate is None else x * x * by * gate


def gated_gradient(gradient, x, gate, by):
    return 2 * by * gradient * x * (1 if gate is None else gate), gradient * torch.ops.tests.gated(x, by=by)


def test_an_operator_with_a_gradient(x):
    gated.register_torch(gated_gradient)
    inputs = x[:2, :3].double(), x[3, :3].double()
    for function in torch.ops.tests.gated, lambda x, gate: torch.ops.tests.gated(x, by=3.0) + gate:
        assert torch.autograd.gradcheck(function, inputs) and torch.autograd.gradgradcheck(function, inputs)
    compiled = torch.compile(lambda x: torch.ops.tests.gated(x, x[0]), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradient(compiled, x), with_gradient(lambda x: 2 * x * x * x[0], x))


def test_a_wrong_gradient_is_named(x):
    gated.register_torch(lambda gradient, *inputs: gradient)
    with pytest.raises(fk.ValidationError, match="for each of x, gate"):
        torch.ops.tests.gated(x).sum().backward()


@pytest.mark.full
def test_the_example_fine_tunes():
    exact, rounded, tuned = map(float, re.findall(r"[\d.]+$", processes.python("examples/fine_tune.py"), re.MULTILINE))
    assert exact < rounded and tuned < (exact + rounded) / 2


@pytest.mark.full
def test_the_example_evaluates_a_model():
    pytest.importorskip("transformers")
    output = processes.python("examples/model_formats.py", "--tokens", 128)
    found = {name: list(map(float, rest)) for name, *rest in map(str.split, output.splitlines()[1:])}
    assert found["float32"][1] < found["mxfp4"][1] < 10 * found["float32"][1]
    assert found["posit8_es2"][0] < found["mxfp4"][0] and "log8" in found
