"""Schemas, preconditions, contexts and Numba bodies."""

import pickle
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastk as fk
from fastk.fusion.custom.schema import parsed
from tests.layouts import assert_same, place

X = np.arange(6, dtype=np.float32).reshape(2, 3)
SCHEMA = "tests::affine.out(Tensor self, Scalar gain=2, Tensor? bias=None, *, float shift=0., "
SCHEMA += "Tensor(a!) out) -> Tensor(a!)"


@fk.custom_op("tests::mul4.out(Tensor input, *, Tensor(a!) output) -> Tensor(a!)", dtypes=[np.float32])
def mul4(input):
    return input * 4


@fk.custom_op(SCHEMA)
def affine(self, gain, bias, shift):
    return self * gain + (shift if bias is None else bias)


@fk.custom_op("tests::split.out(Tensor x, *, Tensor(a!) low, Tensor(b!) high) -> (Tensor(a!), Tensor(b!))")
def split(x):
    return fk.minimum(x, 2), fk.maximum(x, 2)


@fk.custom_op(
    "tests::row_sums.out(Tensor x, int[] skip=[0], *, Tensor(a!) out) -> Tensor(a!)",
    [np.float32, np.float16],
    elementwise=False,
    result=lambda x, skip: fk.TensorInfo(x.shape[:1], x.data_type),
)
def row_sums(x, skip, out):
    for row in range(len(x)):
        out[row] = 0
        for column in range(x.shape[1]):
            out[row] += 0 if column in skip else x[row, column]


def test_calls():
    y, context = np.empty_like(X), fk.KernelContext()
    assert mul4(X, output=y) is mul4(context, input=X, output=y) is y
    assert context.failure_state
    assert_same(y, X * 4)
    assert fk.get_op("tests::mul4.out") is pickle.loads(pickle.dumps(mul4)) is mul4
    assert_same(affine(X), X * 2)
    assert_same(affine(X, 0.5, shift=1, out=y), X / 2 + 1)
    assert_same(affine(X, bias=X[0]), X * 2 + X[0])
    assert_same(split(X, low=y)[1], np.maximum(X, 2))


@pytest.mark.parametrize("layout", ["dense", "transposed", "padded"])
def test_elements_are_paired_in_c_order(layout):
    y = place(np.zeros((3, 2), np.float32), layout)
    assert mul4(place(X, "transposed"), output=y) is y
    assert_same(y, (X * 4).reshape(3, 2))


@pytest.mark.parametrize(
    ("x", "shape", "dtype", "message"),
    [
        (X.astype(np.float64), (2, 3), np.float32, "input has dtype float64"),
        (X, (2, 3), np.float64, "output has dtype float64"),
        (X, (6,), np.float32, "rank 1"),
        (X[:1], (2, 3), np.float32, "element count 6"),
        (None, (2, 3), np.float32, "input is missing"),
    ],
)
def test_preconditions(x, shape, dtype, message):
    y, context = np.full(shape, 7, dtype), fk.KernelContext()
    with pytest.raises(fk.ValidationError, match=message):
        mul4(x, output=y)
    assert mul4(context, x, output=y) is y
    assert not context.failure_state and message in context.failure_state.description
    assert (y == 7).all()


@pytest.mark.parametrize(
    "call",
    [
        lambda: mul4(X, X),
        lambda: mul4(X, out=X),
        lambda: affine(X, "2"),
        lambda: affine(X, 1, gain=1),
        lambda: fk.get_op("no::such"),
    ],
)
def test_bad_calls(call):
    with pytest.raises(fk.ValidationError):
        call()


def test_a_numba_body():
    assert_same(row_sums(X), np.float32([3, 9]))
    out = place(np.zeros(2, np.float32), "byte_swapped")
    assert row_sums(X, [1], out=out) is out and out.tolist() == [2, 8]
    x = X.copy()
    assert row_sums(x, out=x[:, 1]).tolist() == [3, 9]
    with pytest.raises(fk.ValidationError, match="element count 3"):
        row_sums(X, out=np.zeros(3, np.float32))
    with pytest.raises(fk.ValidationError, match="does not compile"):
        row_sums(X.astype(np.float16))


@pytest.mark.parametrize(
    "schema",
    [
        "mul4.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)",
        "a::b.out(Tensor x) -> Tensor",
        "a::b.out(Tensor x, Tensor(a!) out) -> Tensor(a!)",
        "a::b.out(Tensor x, *, Tensor(a!) x) -> Tensor(a!)",
        "a::b.out(Tensor x, *, Tensor(a!) out) -> Tensor(b!)",
        "a::b.out(Matrix x, *, Tensor(a!) out) -> Tensor(a!)",
        "a::b.out(Tensor x, int n=0.5, *, Tensor(a!) out) -> Tensor(a!)",
        "a::b.out(Tensor x, int n=print(1), *, Tensor(a!) out) -> Tensor(a!)",
        "a::b.out(" + "[" * 5000,
        None,
    ],
    ids=lambda schema: str(schema)[:60],
)
def test_malformed_schemas(schema):
    with pytest.raises(fk.ValidationError, match="schema"):
        fk.custom_op(schema)


def test_a_duplicate_name():
    with pytest.raises(fk.ValidationError, match="already registered"):
        fk.custom_op(SCHEMA)(abs)


def test_a_numba_body_sees_current_captures():
    gain, offsets = 2, np.zeros(2000)

    @fk.custom_op("tests::captures.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)", elementwise=False)
    def op(x, out):
        out[0] = np.abs(x[0]) * gain + offsets[7]

    for gain, offsets[7] in (2, 0), (2, 0), (3, 0), (3, 1):
        assert op(np.ones(1)) == gain + offsets[7]


def run_cell(name, expression, more=""):
    namespace = {"fk": fk, "__name__": "notebook"}
    schema = f"tests::{name}.out(Tensor x{more}, *, Tensor(a!) out) -> Tensor(a!)"
    exec(f"@fk.custom_op({schema!r})\ndef op(x, gain=None): return {expression}", namespace)
    return namespace["op"]


def test_running_a_definition_again():
    for gain in 2, 2, 3:
        assert run_cell("again", f"x * {gain}") is fk.get_op("tests::again.out")
        assert_same(fk.get_op("tests::again.out")(X), X * gain)


@settings(max_examples=500)
@given(
    st.lists(
        st.tuples(st.integers(0, len(SCHEMA)), st.integers(0, 9), st.text("(),*!?[]=. :->\"'\n1aeé{", max_size=3)),
        max_size=3,
    )
)
def test_a_mutated_schema_is_refused_or_read_back(edits):
    text = SCHEMA
    for start, length, new in edits:
        text = text[:start] + new + text[start + length :]
    with suppress(fk.ValidationError):
        schema = parsed(text)
        assert parsed(schema.full_name + schema.signature(with_outputs=True))[:3] == schema[:3]
