"""Other libraries' bits: recorded, by their formulas, and from the installed runtimes."""

import itertools
import platform

import numpy as np
import pytest

import fastk as fk
from tests import recorded, runtimes, samples
from tests.layouts import assert_same
from tests.reference import conventions
from tests.reference.conventions import ARM64, RUNTIMES
from tests.reference.quantized import Q

Info, BYTES = fk.QuantizationInfo, ("uint8", "int8")
#: The conventions that the runtimes on this machine follow.
INSTALLED = ARM64 if platform.machine() in ("aarch64", "arm64") else RUNTIMES
WITH_LAYERS = [each for each in INSTALLED if each.startswith(("xnnpack", "onnxruntime"))]
on_x86 = pytest.mark.skipif(INSTALLED is ARM64, reason="the convention is that of x86-64")


def by_id(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case["id"])


def binary(op, convention, a, qa, b, qb, qo, **options):
    operands = fk.QTensor(a, Info(*qa)), fk.QTensor(b, Info(*qb))
    return getattr(fk, op)(*operands, quantization=Info(*qo), convention=convention, **options).data


def drawn(rng, dtype, op):
    return [samples.parameters(rng, dtype, scale=scale) for scale in (0.05, 0.03, 0.1 * 8 ** rng.uniform(-1, 1))]


@by_id(recorded.cases("quantized", "mul", "add", "quantize", "quantize_special"))
@pytest.mark.parametrize("convention", RUNTIMES)
def test_recorded_runtimes(case, convention):
    qa, qb, qo = ((case.get(f"{name}_scale"), case.get(f"{name}_zero_point")) for name in ("a", "b", "out"))
    if "x" in case:
        result = fk.quantize(case["x"], Info(*qo), case["dtype"], convention=convention).data
    else:
        codes = samples.every(case["dtype"])
        # The recordings had operands of one shape, and onnxruntime swaps those that are broadcast.
        a, b = np.broadcast_arrays(codes[:, None], codes) if convention == "onnxruntime" else (codes[:, None], codes)
        result = binary(case["op"], convention, a, qa, b, qb, qo)
    assert_same(result, case[convention.replace("litert", "litert_ref")])


def layer(convention, x, qx, weights, qw, bias, qo):
    """A fully connected layer, as the manual builds it."""
    sums = fk.add(fk.dot(x.astype(np.int16)[:, None] - qx[1], weights.astype(np.int16) - qw[1], dtype=np.int32), bias)
    sums = fk.QTensor(sums, Info(qw[0], axis=1 if np.ndim(qw[0]) else None))
    return fk.requantize(sums, Info(*qo), x.dtype, scale=qx[0], convention=convention).data


@by_id(recorded.cases("arm64", "mul", "add", "quantize", "layer"))
def test_recorded_arm64_runtimes(case):
    convention, parameters = case["convention"], case["parameters"]
    if case["op"] == "quantize":
        result = fk.quantize(case["x"], Info(*parameters[0]), case["dtype"], convention=convention).data
    elif case["op"] == "layer":
        qx, qw, qo = parameters
        result = layer(convention, case["x"], qx, case["weights"], qw, case["bias"], qo)
    else:
        (a, b), (qa, qb, qo) = samples.every_pair(case["dtype"], case["dtype"]), parameters
        result = binary(case["op"], convention, a, qa, b, qb, qo)
    assert_same(result, case["out"])


@by_id([case for case in recorded.cases("acl_mul", "mul", "cmul") if case["valid"] and not case["defect"]])
def test_recorded_arm_compute(case):
    a, b, expected = case["a"], case["b"], case.get("out_vector", case["out"])
    if case["op"] == "cmul":
        np.testing.assert_allclose(
            fk.mul(a, b), expected, atol=0 if "out_vector" in case else 1e-5 * abs(expected).max(), rtol=0
        )
        return
    parameters = case["qinfo"] or [None] * 3
    types = [fk.DataType[name] for name in case["types"]]
    infos = [
        fk.TensorInfo(x.shape, element, Info(*q) if element.kind == "quantized" else None)
        for x, element, q in zip((a, b, expected), types, parameters, strict=True)
    ]
    kernel = fk.CpuMulKernel()
    kernel.configure(*infos, 1 / case["scale_den"], case["overflow"].lower(), case["rounding"].lower())
    result = kernel.run(a, b, np.empty_like(expected))
    if not infos[2].is_quantized:
        return assert_same(result, expected)
    assert abs(result.astype(int) - expected).max() <= 1
    if expected.itemsize == 1 and "out_vector" in case:
        kernel.configure(*infos, 1 / case["scale_den"], convention="acl")
        assert_same(kernel.run(a, b, result), expected)


def test_all_that_arm_compute_accepts():
    accepted = [case for case in recorded.cases("acl_mul", "validate_mul") if case["valid"]]
    assert len(accepted) > 50
    for case in accepted:
        types = [fk.DataType[name] for name in case["types"]]
        infos = [
            fk.TensorInfo(shape, element, Info(0.5) if element.kind == "quantized" else None)
            for shape, element in zip(case["shapes"], types, strict=True)
        ]
        status = fk.CpuMulKernel.validate(*infos, case["scale"], case["overflow"].lower(), case["rounding"].lower())
        assert status, f"{case['id']}: {status.description}"


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("convention", [*RUNTIMES, *ARM64, "acl"])
def test_formulas(rng, convention, dtype):
    a, b = samples.every_pair(dtype, dtype)
    for op in ["mul"] * 4 + ["add"] * 4 * (convention != "acl"):
        qa, qb, qo = drawn(rng, dtype, op)
        assert_same(
            binary(op, convention, a, qa, b, qb, qo), getattr(conventions, op)(convention, a, qa, b, qb, qo), op
        )
    if convention != "acl":
        x = np.concatenate([samples.edges("float32"), samples.near_ties(rng, qo.scale, 3000)])
        assert_same(
            fk.quantize(x, Info(*qo), dtype, convention=convention).data, conventions.quantize(convention, x, qo, dtype)
        )


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("scale", [1e-11, 1e-4, 0.3])
def test_litert_requantize(rng, axis, scale):
    codes, qo = samples.noise(rng, "int32", (40, 70)), samples.parameters(rng, "int8")
    q = samples.parameters(rng, "int32", codes.shape, axis, scale=scale)._replace(zero_point=0)
    result = fk.requantize(fk.QTensor(codes, Info(*q)), Info(*qo), np.int8, convention="litert")
    assert_same(result.data, conventions.litert_requantize(codes, q, qo, "int8"))


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("convention", ["xnnpack", "onnxruntime", *ARM64])
def test_float_requantize(rng, convention, axis):
    sums, qo = samples.values(rng, "int32", 2100 - 15)[:2100].reshape(30, 70), samples.parameters(rng, "int8")
    for scale in 1e-9, 1e-4, 0.3:
        q = samples.parameters(rng, "int32", sums.shape, axis, scale=scale)._replace(zero_point=0)
        result = fk.requantize(fk.QTensor(sums, Info(*q)), Info(*qo), np.int8, scale=0.7, convention=convention)
        assert_same(result.data, conventions.float_requantize(sums, q, qo, "int8", scale=0.7))


def test_the_delegate_rounds_three_and_a_half_up():
    sums = fk.QTensor(np.int32([3]), Info(0.35))
    assert fk.requantize(sums, Info(0.3), np.int8, convention="xnnpack").data == [4]


@pytest.mark.parametrize("convention", ARM64)
@pytest.mark.parametrize("op", ["mul", "add"])
def test_arm64_formulas_at_the_ends_of_their_ratios(op, convention):
    a, b = samples.every_pair("uint8", "uint8")
    for ratio, zero_point in itertools.product((2**-10, 0.5, 255.99), (0, 128, 255)):
        qa, qb, qo = Q(ratio, zero_point), Q(ratio if op == "add" else 1, zero_point), Q(1, 100)
        assert_same(binary(op, convention, a, qa, b, qb, qo), getattr(conventions, op)(convention, a, qa, b, qb, qo))


def test_what_was_not_checked_is_refused():
    codes, q = np.uint8([1, 2]), Q(1, 0)
    for ratio in 2**-11, 1 - 2**-24, 256:
        with pytest.raises(fk.ValidationError, match="ratio"):
            binary("add", "onnxruntime_arm64", codes, Q(ratio, 0), codes, Q(ratio, 0), q)
    with pytest.raises(fk.ValidationError, match="core to core"):
        fk.requantize(np.int32(codes), Info(1), np.uint8, convention="xnnpack_arm64")
    for source in fk.QTensor(codes, Info(1)), fk.QTensor(np.int32(codes), Info(1, 3)):
        with pytest.raises(fk.ValidationError, match="int32 accumulators"):
            fk.requantize(source, Info(1), np.uint8, convention="onnxruntime")


@pytest.mark.full
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("runtime", WITH_LAYERS)
def test_installed_fully_connected_layers(rng, runtime, dtype, per_channel):
    if "xnnpack" in runtime and dtype == "uint8" and (per_channel or runtime in ARM64):
        pytest.skip("it has no such layer, or one that depends on the core")
    for rows, ties in itertools.product((1, 150), (False, True)):
        operands = runtimes.random_layer(rng, dtype, rows, per_channel=per_channel, ties=ties)
        assert_same(layer(runtime, *operands), runtimes.fully_connected(runtime, *operands).result())


@pytest.mark.full
@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("runtime", INSTALLED)
def test_installed_runtimes(runtime, dtype):
    seed = np.random.SeedSequence().entropy
    rng, (a, b) = np.random.default_rng(seed), samples.every_pair(dtype, dtype)
    for op in ["mul", "add"] * 10:
        qa, qb, qo = drawn(rng, dtype, op)
        expected = runtimes.binary(runtime, op, a, qa, b, qb, qo).result()
        assert_same(binary(op, runtime, a, qa, b, qb, qo), expected, f"{op}, seed {seed}")
        x = samples.near_ties(rng, qo.scale, 4096)
        expected = runtimes.quantize(runtime, x, qo, dtype).result()
        assert_same(fk.quantize(x, Info(*qo), dtype, convention=runtime).data, expected, f"seed {seed}")


def patterns(shape):
    """Every pair of shapes that have these extents or 1, and some of fewer dimensions."""
    shapes = list(itertools.product(*[(1, extent) for extent in shape]))
    return [*itertools.product(shapes, shapes), ((), shape), (shape, ()), (shape[-1:], shape), (shape, shape[-1:])]


#: Ratios that make many ties, at which formulas differ.
TYING = [Q(0.05, 128), Q(0.03, 121), Q(0.1, 139)], [Q(0.1, 125), Q(0.3, 137), Q(0.2, 129)]


def check_broadcast(rng, op, runtime, shapes, expected):
    """PyTorch's add is refused unless all elements are one row, or rows are whole vectors."""
    sizes = {int(np.prod(shape)) for shape in shapes} - {1}
    is_one_row = sizes <= {int(np.prod(np.broadcast_shapes(*shapes)))}
    row = [1, *[extent for extent in np.broadcast_shapes(*shapes) if extent > 1]][-1]
    for qa, qb, qo in TYING:
        a, b = (rng.integers(90, 170, shape, np.uint8) for shape in shapes)
        if (op, runtime) == ("add", "torch") and not is_one_row and row % 64:
            with pytest.raises(fk.ValidationError, match="broadcast"):
                binary(op, runtime, a, qa, b, qb, qo)
        else:
            assert_same(binary(op, runtime, a, qa, b, qb, qo), expected(a, qa, b, qb, qo), f"{op} of {shapes}")


@pytest.mark.parametrize("runtime", ["onnxruntime", "torch"])
def test_formulas_under_broadcasting(rng, runtime):
    for shapes in *patterns((64, 128)), *patterns((50, 70)):
        check_broadcast(rng, "add", runtime, shapes, lambda *operands: conventions.add(runtime, *operands))


@pytest.mark.full
@pytest.mark.parametrize("op", ["add", "mul"])
@pytest.mark.parametrize("runtime", INSTALLED)
def test_installed_runtimes_under_broadcasting(rng, runtime, op):
    """The last few elements of PyTorch's add are not reproduced, so it gets whole vectors."""
    has_tail = (op, runtime) == ("add", "torch")
    for shapes in patterns((64, 64, 64) if has_tail else (21, 30, 19)):
        if not has_tail or max(map(np.prod, shapes)) > 1:
            check_broadcast(
                rng, op, runtime, shapes, lambda *operands: runtimes.binary(runtime, op, *operands).result()
            )


@pytest.mark.full
@on_x86
@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_installed_onnxruntime_on_single_elements(shape):
    (qa, qb, qo), (a, b) = TYING[0], samples.every_pair("uint8", "uint8")
    swaps = conventions.add("onnxruntime", a, qa, b, qb, qo) != conventions.add("onnxruntime", b, qb, a, qa, qo)
    for at in np.flatnonzero(swaps)[:5]:
        operands = a[at : at + 1].reshape(shape), qa, b[at : at + 1].reshape(shape), qb, qo
        assert_same(binary("add", "onnxruntime", *operands), runtimes.binary("onnxruntime", "add", *operands).result())


@pytest.mark.full
@pytest.mark.parametrize(("axis", "block_size"), [(0, None), (1, None), (1, 16), (0, 5)])
def test_installed_onnxruntime_per_axis(rng, axis, block_size):
    q = samples.parameters(rng, "int8", (33, 70), axis, block_size)
    x = samples.near_ties(rng, conventions.spread(q, (33, 70))[0], (33, 70))
    expected = runtimes.quantize(WITH_LAYERS[1], x, q, "int8", axis=axis, block_size=block_size).result()
    assert_same(fk.quantize(x, Info(*q), "int8", convention=WITH_LAYERS[1]).data, expected)


@pytest.mark.full
def test_installed_litert_convolution(rng):
    x, weights = (rng.integers(-127, 128, shape).astype(np.int8) for shape in ((500, 16), (24, 16)))
    scales, bias = np.float32(rng.uniform(0.002, 0.01, 24)), rng.integers(-5000, 5000, 24).astype(np.int32)
    qx, qo = Q(np.float32(0.04), -7), Q(np.float32(0.09), 5)
    expected = runtimes.pointwise_convolution("litert", x, qx, weights, scales, bias, qo).result()
    sums = fk.QTensor((x.astype(np.int32) - qx.zero_point) @ weights.T + bias, Info(scales, axis=1))
    assert_same(fk.requantize(sums, Info(*qo), np.int8, scale=qx.scale, convention="litert").data, expected)
