"""Saving and loading, other programs' files, and damaged ones."""

import json
import os
import pickle
from contextlib import suppress
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import fastk as fk
from tests.catalogue import codes
from tests.layouts import assert_same, place
from tests.reference import schemes as reference

FIXTURES = Path(__file__).parent.parent / "fixtures"


def version_1_tensors():
    """What fixtures/version_1.safetensors holds. Neither may change."""
    x = np.arange(12).reshape(3, 4) % 7
    names = "bool uint8 int64 float16 float32 complex64 complex128 bfloat16"
    names += " float8_e4m3fn float8_e3m4 float4_e2m1fn int4"
    return {name: x.astype(getattr(ml_dtypes, name, name)) for name in names.split()} | {
        "0-d": np.array(2.5),
        "empty": np.zeros((0, 2), np.int8),
        "per tensor": fk.QTensor(x.astype(np.uint8), fk.QuantizationInfo(0.1, 200)),
        "per tensor.scale": np.float32([7]),
        "per axis": fk.QTensor(x.astype(np.int32), fk.QuantizationInfo([1, 2, 3, 4], [-1, 0, 1, 2], -1)),
        "blocks": fk.QTensor(x.astype(ml_dtypes.int4), fk.QuantizationInfo([[1, 2]] * 3, -8, 1, 3)),
        "posit é": fk.CustomTensor(x.astype(np.uint16), fk.posit(12, 1)),
    }


def assert_all_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert type(actual[name]) is type(tensor)
        assert getattr(actual[name], "_coding", None) == getattr(tensor, "_coding", None)
        assert_same(codes(actual[name]), codes(tensor), name)


def test_version_1_opens():
    assert_all_same(fk.load(FIXTURES / "version_1.safetensors"), version_1_tensors())


def version_2_tensors():
    """What fixtures/version_2.safetensors holds, beside the metadata {"format": "pt"}. Neither may change."""
    data, scales = np.arange(288, dtype=np.uint16).astype(np.uint8).reshape(2, 144) // 5, np.uint8([[60, 70], [0, 50]])
    own = fk.Scheme("uint3", (2, 4), None, zero_point=True, name="mine")
    return version_1_tensors() | {
        "nvfp4": fk.QTensor.from_packed("nvfp4", (2, 19), data[:, :10], scales, tensor_scale=0.1),
        "q4_k": fk.QTensor.from_packed("q4_k", (2, 256), data),
        "own": fk.QTensor.from_packed(own, (2, 8), data[:, 9:12], np.float16([[1, -2]]), np.uint8([[0, 7]])),
        "posits": fk.QTensor.from_packed(fk.Scheme(fk.posit(8), "row"), (2, 3), data[:, :3], np.float32([[1], [2]])),
        "listed": fk.QTensor.from_packed(fk.Scheme([-1, 0, 3], "tensor"), (2, 4), data[:, :1], np.float32(2)),
        "float codes": fk.QTensor(scales.view(ml_dtypes.float8_e4m3fn), fk.QuantizationInfo(0.1)),
        "odd": scales.ravel()[:3].view(ml_dtypes.float6_e2m3fn)[::2],
        "int2": np.int8([-2, 1, 0, 1, -1]).astype(ml_dtypes.int2),
    }


def test_version_2_opens_and_is_written_again(tmp_path):
    expected, loaded = version_2_tensors(), fk.load(FIXTURES / "version_2.safetensors")
    fk.save(tmp_path / "file", loaded)
    assert (tmp_path / "file").read_bytes() == (FIXTURES / "version_2.safetensors").read_bytes()
    assert loaded.metadata == {"format": "pt"}
    assert_all_same(loaded, expected)
    for name, tensor in expected.items():
        assert getattr(loaded[name], "scheme", None) == getattr(tensor, "scheme", None)
        assert_same(np.asarray(loaded[name]), np.asarray(tensor), name)


def test_int4_takes_half_the_room_of_int8(tmp_path, rng):
    x = rng.standard_normal((64, 1024), np.float32)
    for dtype in np.int8, ml_dtypes.int4:
        q = fk.calibrate(x, dtype, axis=1, block_size=128, symmetric=True)
        fk.save(tmp_path / "file", {"w": fk.quantize(x, q)})
        assert (tmp_path / "file").stat().st_size < x.size * (q.code_type.bits + 0.25) / 8 + 400


@pytest.mark.parametrize(("code", "size"), [("F4", 6), ("F6_E2M3", 9), ("F6_E3M2", 9), ("F8_E8M0", 12)])
def test_narrow_types_of_safetensors_survive(tmp_path, rng, code, size):
    header = {"__metadata__": {"by": "me"}, "w": {"dtype": code, "shape": [4, 3], "data_offsets": [0, size]}}
    text, data = json.dumps(header, separators=(",", ":")).encode(), rng.bytes(size)
    text += b" " * (-len(text) % 8)
    (tmp_path / "theirs").write_bytes(len(text).to_bytes(8, "little") + text + data)
    tensors = fk.load(tmp_path / "theirs")
    assert reference.packed(tensors["w"].ravel(), 8 * size // 12).tobytes() == data
    assert_same(fk.cast(tensors["w"], np.float32), tensors["w"].astype(np.float32))
    fk.save(tmp_path / "ours", tensors)
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()


def test_round_trip(tmp_path):
    x = np.arange(12, dtype=np.int16).reshape(3, 4)
    tensors = version_1_tensors() | {name: place(x, name) for name in ("transposed", "reversed", "byte_swapped")}
    fk.save(tmp_path / "file", tensors)
    assert_all_same(fk.load(tmp_path / "file"), tensors)
    assert os.listdir(tmp_path) == ["file"]


def test_other_programs(tmp_path):
    tensors = {"w": np.arange(4).astype(ml_dtypes.bfloat16), "b": np.ones((2, 2), np.float32)}
    save_file(tensors, tmp_path / "theirs", {"format": "pt"})
    assert_all_same(fk.load(tmp_path / "theirs"), tensors)
    fk.save(tmp_path / "ours", tensors)
    assert_all_same(load_file(tmp_path / "ours"), tensors)


def test_a_refused_save_keeps_the_old_file(tmp_path):
    fk.save(tmp_path / "file", {"x": np.ones(2)})
    for tensors in {"x": np.array(["text"])}, {1: np.ones(2)}, np.ones(2):
        with pytest.raises(fk.ValidationError):
            fk.save(tmp_path / "file", tensors)
    assert fk.load(tmp_path / "file")["x"].tolist() == [1, 1]


def test_a_truncated_file(tmp_path):
    content = (FIXTURES / "version_1.safetensors").read_bytes()
    for length in 0, 5, 100, len(content) - 1:
        (tmp_path / "file").write_bytes(content[:length])
        with pytest.raises(fk.ValidationError, match="truncated"):
            fk.load(tmp_path / "file")


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ({"version": 3}, "newer fastk"),
        ({"version": 1, "tensors": {"x": {"format": {"name": "unknown", "bits": 8}}}}, "register_format"),
        ({"version": 1, "tensors": {"x": {"packing": 2}}}, "damaged"),
    ],
)
def test_descriptions_that_cannot_be_followed(tmp_path, description, message):
    save_file({"x": np.ones(2, np.uint8)}, tmp_path / "file", {"fastk": json.dumps(description)})
    with pytest.raises(fk.ValidationError, match=message):
        fk.load(tmp_path / "file")


words = st.sampled_from(
    [
        "x",
        "x.scale",
        "p",
        "posit8_es2",
        "bfloat16",
        "complex128",
        "int4",
        "dtype",
        "format",
        "name",
        "bits",
        "nf4",
        "row",
    ]
)
junk = st.recursive(
    st.none() | st.integers(-2, 9) | st.integers() | st.floats() | words,
    lambda inner: st.lists(inner) | st.dictionaries(words, inner),
    max_leaves=4,
)


@pytest.mark.parametrize("examples", [40, pytest.param(300, marks=pytest.mark.full)])
def test_a_mutated_description_is_refused_or_gives_usable_tensors(tmp_path, examples):
    @settings(max_examples=examples)
    @given(st.data())
    def check(data):
        load_mutated(tmp_path, data)

    check()


def load_mutated(tmp_path, data):
    path, ones = tmp_path / "file", np.ones((2, 2), np.uint8)
    tensors = {"x": fk.QTensor(ones, fk.QuantizationInfo([1, 2], axis=0)), "p": fk.CustomTensor(ones, fk.posit(8))}
    packed = fk.QTensor.from_packed(fk.Scheme("int8", 2), (2, 2), ones, np.float32([[1], [2]]))
    fk.save(path, tensors | {"s": packed, "n": ones.view(ml_dtypes.int4)})
    with safe_open(path, "np") as file:
        node = description = json.loads(file.metadata()["fastk"])
    while isinstance(node[key := data.draw(st.sampled_from(list(node)))], dict) and data.draw(st.integers(0, 5)):
        node = node[key]
    node[key] = data.draw(junk)
    save_file(load_file(path), path, {"fastk": json.dumps(description)})
    with suppress(fk.ValidationError):
        assert all(np.asarray(tensor).size in (2, 4) for tensor in fk.load(path).values())


def test_a_format_that_is_defined_again(tmp_path):
    def run_cell(steps):
        return fk.register_format("defined_again", 8, lambda bits: bits / steps, lambda x: int(x * steps))

    path, old = tmp_path / "file", fk.cast([1.5], run_cell(2))
    assert run_cell(2) is fk.get_format("defined_again")
    fk.save(path, {"x": old})
    assert float(fk.load(path)["x"]) == 1.5
    new = fk.cast([1.5], run_cell(4))
    assert (old.data, new.data) == (3, 6)
    for tensor in old, new:
        assert pickle.loads(pickle.dumps(tensor)).format is tensor.format and float(tensor) == 1.5
    with pytest.raises(fk.ValidationError, match="earlier definition"):
        fk.save(path, {"x": old})
