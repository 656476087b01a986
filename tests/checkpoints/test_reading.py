"""Other programs' layouts read back with their values, and what is unknown or damaged is refused."""

import json

import gguf
import ml_dtypes
import numpy as np
import pytest
from gguf import GGMLQuantizationType as TensorType
from gguf import GGUFValueType as ValueType
from numpy.testing import assert_array_equal

import fastk as fk
from tests.checkpoints.models import BF16, E2M1, E4M3, UP, config_of, convert, llama, real, save_folder, save_gguf

F32 = np.float32
ROWS, WIDTH = 204, 320  # Neither is a multiple of 128, and the rows do not fill words of zero points.


def nibbles(codes):
    return (codes[..., 0::2] | codes[..., 1::2] << 4).astype(np.uint8)


def words(codes, bits):
    codes = np.pad(codes, ((0, 0), (0, -codes.shape[1] % (32 // bits))))
    return np.ascontiguousarray(nibbles(codes) if bits == 4 else codes.astype(np.uint8)).view(np.int32)


def spread(scale, block):
    return scale.astype(F32).repeat(block[0], -2).repeat(block[1], -1)[..., :ROWS, :WIDTH]


def scales(rng, block, dtype=F32):
    return rng.uniform(0.5, 2, (-(-ROWS // block[0]), -(-WIDTH // block[1]))).astype(dtype)


def packed_integers(bits, group, has_zero_point):
    def make(rng):
        codes, scale = rng.integers(0, 1 << bits, (ROWS, WIDTH)), scales(rng, (1, group), BF16)
        zero = rng.integers(0, 1 << bits, scale.shape) if has_zero_point else np.full(scale.shape, 1 << bits - 1)
        parts = {"_packed": words(codes, bits), "_scale": scale, "_shape": np.array(codes.shape)}
        parts |= {"_zero_point": words(zero.T, bits).T.copy()} if has_zero_point else {}
        return parts, (codes - spread(zero, (1, group))).astype(F32) * spread(scale, (1, group))

    return make


def int8_with_zero_points(rng):
    codes, scale = rng.integers(-128, 128, (ROWS, WIDTH), np.int8), scales(rng, (1, WIDTH), np.float16)
    zero = rng.integers(-128, 128, scale.shape, np.int8)
    return {"": codes, "_scale": scale, "_zero_point": zero}, (codes.astype(F32) - zero) * scale


def fp8(block, suffix="_scale", shape=None):
    def make(rng):
        codes, scale = rng.normal(0, 50, (ROWS, WIDTH)).astype(E4M3), scales(rng, block)
        stored = scale if shape is None else scale.reshape(shape)
        return {"": codes, suffix: stored}, codes.astype(F32) * spread(scale, block)

    return make


def powers_of_two(rng, block):
    exponents = rng.integers(115, 130, scales(rng, block).shape, np.uint8)
    return exponents, spread(2.0 ** (exponents - 127.0), block)


def fp8_with_exponents(block, suffix):
    def make(rng):
        codes, (exponents, scale) = rng.normal(0, 50, (ROWS, WIDTH)).astype(E4M3), powers_of_two(rng, block)
        return {"": codes, suffix: exponents}, codes.astype(F32) * scale

    return make


def fp4(rng):
    codes = rng.integers(0, 16, (ROWS, WIDTH), np.uint8)
    return nibbles(codes), codes.view(E2M1).astype(F32)


def mxfp4(rng):
    (codes, steps), (exponents, scale) = fp4(rng), powers_of_two(rng, (1, 32))
    return {"_packed": codes, "_scale": exponents}, steps * scale


def nvfp4(rng):
    (codes, steps), scale, whole = fp4(rng), scales(rng, (1, 16), E4M3), F32([2688 / 0.83])
    return {"_packed": codes, "_scale": scale, "_global_scale": whole}, steps * (spread(scale, (1, 16)) / whole)


def modelopt(rng):
    (codes, steps), scale, whole = fp4(rng), scales(rng, (1, 16), E4M3), np.array(0.83 / 2688, F32)
    return {"": codes, "_scale": scale, "_scale_2": whole}, steps * (spread(scale, (1, 16)) * whole)


LAYOUTS = {
    "int4": packed_integers(4, 64, False),
    "int4 with zero points": packed_integers(4, 32, True),
    "int8 in words": packed_integers(8, WIDTH, False),
    "int8 in words with zero points": packed_integers(8, 64, True),
    "int8 with zero points": int8_with_zero_points,
    "fp8 by row": fp8((1, WIDTH)),
    "fp8 by tensor": fp8((ROWS, WIDTH), shape=()),
    "fp8 by block": fp8((128, 128)),
    "weight_scale_inv": fp8((128, 128), "_scale_inv"),
    "weight_scale_inv in E8M0": fp8_with_exponents((128, 128), "_scale_inv"),
    "mxfp8": fp8_with_exponents((1, 32), "_scale"),
    "mxfp4": mxfp4,
    "nvfp4": nvfp4,
    "ModelOpt": modelopt,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_reads_and_converts_with_its_values(layout, tmp_path, rng, small_slabs):
    parts, expected = LAYOUTS[layout](rng)
    folder = save_folder(tmp_path / "model", {UP + suffix: part for suffix, part in parts.items()}, shards=2)
    with fk.open_checkpoint(folder) as checkpoint:
        assert list(checkpoint) == [UP] and isinstance(checkpoint[UP], fk.QTensor)
        assert_array_equal(fk.dequantize(checkpoint[UP]), expected)
    assert_array_equal(fk.load(convert(folder, "float32") / "model-00001-of-00002.safetensors")[UP], expected)


def test_a_declared_block_decides_where_shapes_cannot(tmp_path, rng):
    parts, expected = fp8((120, 120), "_scale_inv")(rng)  # Blocks of 128 would have as many scales.
    declared = {"quant_method": "fp8", "weight_block_size": [120, 120]}
    save_folder(tmp_path, {UP + suffix: part for suffix, part in parts.items()}, quantization_config=declared)
    assert_array_equal(real(fk.open_checkpoint(tmp_path)[UP]), expected)


def test_a_declared_block_is_never_overruled(tmp_path):
    tensors = {UP: np.ones((768, 128), E4M3), f"{UP}_scale_inv": np.ones((8, 1), F32)}  # Two for each head of 192 rows.
    save_folder(tmp_path, tensors, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    with pytest.raises(fk.ValidationError, match=r"no declared block.*128, 128"):
        fk.open_checkpoint(tmp_path)


def test_deepseek_v4(tmp_path, rng):
    (dense, dense_values), (expert, expert_values) = fp8_with_exponents((128, 128), "_scale")(rng), mxfp4(rng)
    tensors = {"attn.wo_b.weight": dense[""], "attn.wo_b.scale": dense["_scale"].view(ml_dtypes.float8_e8m0fnu)}
    tensors |= {"experts.0.w1.weight": expert["_packed"].view(np.int8), "experts.0.w1.scale": expert["_scale"]}
    fk.save(tmp_path / "model.safetensors", tensors | {"norm.scale": SCALE})
    (tmp_path / "config.json").write_text(
        '{"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}'
    )
    with fk.open_checkpoint(tmp_path) as checkpoint:
        assert checkpoint.keys() == {"attn.wo_b.weight", "experts.0.w1.weight", "norm.scale"}
        assert_array_equal(real(checkpoint["attn.wo_b.weight"]), dense_values)
        assert_array_equal(real(checkpoint["experts.0.w1.weight"]), expert_values)


def save_comfy(path, parts, record, is_in_header):
    tensors = {f"x.weight{suffix}": part for suffix, part in parts.items()} | {"x.input_scale": np.array(2, F32)}
    metadata = {"config": "{}"}
    if is_in_header:
        metadata["_quantization_metadata"] = json.dumps({"format_version": "1.0", "layers": {"x": record}})
    else:
        tensors["x.comfy_quant"] = np.frombuffer(json.dumps(record).encode(), np.uint8)
    fk.save(path, tensors, metadata)
    return path


@pytest.mark.parametrize("is_in_header", [False, True])
def test_comfyui_is_read_only_where_its_layout_is_the_usual_one(is_in_header, tmp_path, rng):
    int8 = {"": CODES.view(np.int8), "_scale": SCALE}
    for parts, record, named in [
        (modelopt(rng)[0], {"format": "nvfp4"}, "nvfp4"),
        (LAYOUTS["mxfp8"](rng)[0], {"format": "mxfp8"}, "mxfp8"),
        (int8, {"format": "int8_tensorwise", "convrot": True}, "int8_tensorwise with convrot"),
    ]:
        with pytest.raises(fk.ValidationError, match=f"ComfyUI's layout of {named}"):
            fk.open_checkpoint(save_comfy(tmp_path / f"{named}.safetensors", parts, record, is_in_header))
    parts, expected = LAYOUTS["fp8 by tensor"](rng)
    path = save_comfy(tmp_path / "fp8.safetensors", parts, {"format": "float8_e4m3fn"}, is_in_header)
    result = fk.load(convert(path, "f32"))
    assert list(result) == ["x.weight"] and result.metadata == {"config": "{}"}
    assert_array_equal(result["x.weight"], expected)


def test_an_unknown_sign_in_the_header_refuses_codes_but_not_values(tmp_path):
    metadata = {"quantization_config": '{"method": "svdquant"}'}
    fk.save(tmp_path / "codes", {"x.weight": CODES, "x.weight_scale": SCALE}, metadata)
    with pytest.raises(fk.ValidationError, match="header's quantization_config"):
        fk.open_checkpoint(tmp_path / "codes")
    fk.save(tmp_path / "values", {"x.weight": SCALE}, metadata)
    assert_array_equal(fk.open_checkpoint(tmp_path / "values")["x.weight"], SCALE)


def test_of_several_variants_one_is_read_and_written(tmp_path):
    folder = tmp_path / "unet"
    folder.mkdir(), (folder / "config.json").write_text('{"_class_name": "UNet2DModel"}')
    for variant, value in (".fp16", 16), ("", 32):
        fk.save(folder / f"diffusion_pytorch_model{variant}.safetensors", {"x.weight": SCALE * value})
        out = convert(folder, "bf16", "--force")
        assert {file.name for file in out.iterdir()} == {"config.json", "diffusion_pytorch_model.safetensors"}
        assert real(fk.open_checkpoint(out)["x.weight"])[0, 0] == value and config_of(out)["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"model.safetensors": "version https://git-lfs.github.com/spec/v1\noid sha256:0\n"}, "git lfs pull"),
        ({}, "the folder is empty"),
        ({"model_index.json": "{}", "unet/x.safetensors": "", "vae/x.safetensors": ""}, "diffusers.*unet, vae"),
        ({"snapshots/12fd/model.safetensors": ""}, "snapshots/12fd"),
        ({"pytorch_model.bin": ""}, "pickles"),
        ({"config.json": "{}"}, "no .safetensors file$"),
    ],
)
def test_a_folder_without_weights_is_told_the_real_cause(files, said, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True), (tmp_path / name).write_text(text)
    with pytest.raises(fk.ValidationError, match=said):
        fk.open_checkpoint(tmp_path)


def test_a_name_on_the_hub_is_told_how_to_download():
    with pytest.raises(FileNotFoundError, match="hf download HuggingFaceTB/SmolLM2-135M"):
        fk.open_checkpoint("HuggingFaceTB/SmolLM2-135M")


def test_experts_in_blocks_and_scales_get_their_models_axes_back(tmp_path, rng, small_slabs):
    name, codes = "model.layers.0.mlp.experts.down_proj", rng.integers(0, 16, (3, 96, 96), np.uint8)
    exponents = rng.integers(120, 130, (3, 96, 3), np.uint8)
    expected = codes.view(E2M1).astype(F32) * 2.0 ** (exponents.repeat(32, -1) - 127.0)
    tensors = {f"{name}_blocks": nibbles(codes).reshape(3, 96, 3, 16), f"{name}_scales": exponents}
    folder = save_folder(tmp_path / "model", tensors, quantization_config={"quant_method": "mxfp4"})
    assert_array_equal(real(fk.open_checkpoint(folder)[name]), expected)
    assert_array_equal(real(fk.open_checkpoint(convert(folder, "bfloat16"))[name]), expected.swapaxes(1, 2))


def test_it_is_a_lazy_read_only_mapping_whose_tensors_outlive_it(tmp_path, rng):
    tensors = llama(rng) | {"scalar": np.array(3), "empty": np.zeros((0, 4), F32), "mask": np.eye(2, dtype=bool)}
    with fk.open_checkpoint(save_folder(tmp_path, tensors, shards=3)) as checkpoint:
        assert checkpoint.metadata == {"format": "pt"} and checkpoint.keys() == tensors.keys()
        assert "other" not in checkpoint and checkpoint.get("other") is None
        taken = dict(checkpoint)
    for name, tensor in tensors.items():
        assert_array_equal(taken[name], tensor, strict=True)
    assert not taken[UP].flags.writeable and not taken[UP].flags.owndata
    with pytest.raises(fk.ValidationError, match="closed"):
        checkpoint[UP]


def test_fastks_own_files(tmp_path, rng):
    x = rng.normal(size=(8, 256)).astype(F32)
    tensors = {name: fk.quantize(x, name) for name in ("nvfp4", "q8_0", "int4")}
    tensors |= {"affine": fk.quantize(x, fk.QuantizationInfo(0.1, 128)), "e2m1": x.astype(E2M1), "plain": x}
    fk.save(tmp_path / "own.safetensors", tensors, metadata={"by": "me"})
    for path in tmp_path / "own.safetensors", convert(tmp_path / "own.safetensors", "float32"):
        with fk.open_checkpoint(path) as checkpoint:
            assert checkpoint.metadata == {"by": "me"} and checkpoint.keys() == tensors.keys()
            for name, tensor in tensors.items():
                assert_array_equal(real(checkpoint[name]), real(tensor))


@pytest.mark.parametrize(
    ("declared", "named"),
    [
        ({"quant_method": "gptq", "bits": 4}, "GPTQ"),
        ({"quant_method": "awq"}, "AWQ"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"group_size": 64, "bits": 4}, "MLX"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "W4A16_AWQ"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "marlin-24"),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": {"format": "lut-b"}}}, "lut-b"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {"u": 1}}}, "transform_config"),
        ({"quant_method": "fp8", "weight_block_size": [0]}, "damaged"),
        ("fp8", "damaged"),
    ],
)
def test_another_method_is_refused_by_name(declared, named, tmp_path):
    with pytest.raises(fk.ValidationError, match=named):
        fk.open_checkpoint(save_folder(tmp_path, {UP: np.ones((2, 2), F32)}, quantization_config=declared))


CODES, SCALE = np.ones((4, 32), E4M3), np.ones((4, 1), F32)
INT3 = {"x.weight_packed": np.ones((4, 3), np.int32), "x.weight_shape": np.array([4, 32]), "x.weight_scale": SCALE}


@pytest.mark.parametrize(
    ("tensors", "named"),
    [
        ({"x.qweight": np.ones((4, 4), np.int32), "x.scales": SCALE}, "GPTQ or AWQ"),
        ({"x.weight": CODES.view(np.uint8), "x.weight.absmax": SCALE}, "bitsandbytes"),
        (INT3, "3-bit"),
        (INT3 | {"x.weight_g_idx": np.arange(32)}, "actorder"),
        ({"x.weight": CODES, "x.scale_weight": SCALE}, "ComfyUI"),
        ({"x.weight": CODES.view(np.int8), "x.weight_scale_inv": SCALE}, "x.weight"),
        ({"x.weight": CODES, "x.weight_scale": np.ones((3, 5), F32)}, "no block that is in use"),
        ({"x.weight_packed": CODES.view(np.uint8), "x.weight_scale": CODES[:, :4].copy()}, "global_scale is missing"),
        ({"x.weight_packed": CODES.view(np.uint8), "x.weight_scale": np.ones((4, 3), np.uint8)}, "x.weight is damaged"),
        ({"x.weight_scale_inv": SCALE}, "without its weight"),
        ({"x.weight": CODES, "x.scale": SCALE}, "x.scale"),
        ({"x.weight": CODES, "x.weight_scale": SCALE, "x.hadamard": SCALE}, "x.hadamard"),
        ({"x.weight": CODES, "x.weight_scale": SCALE, "x.weight.offset": SCALE}, "x.weight.offset"),
        ({"x.weight": np.ones((768, 128), E4M3), "x.weight_scale_inv": np.ones((8, 1), F32)}, "no block"),
    ],
)
def test_codes_never_pass_for_values(tensors, named, tmp_path):
    with pytest.raises(fk.ValidationError, match=named):
        fk.open_checkpoint(save_folder(tmp_path, tensors))


def test_a_damaged_folder_is_refused(tmp_path, rng):
    folder = save_folder(tmp_path / "model", llama(rng), shards=2)
    index, shard = folder / "model.safetensors.index.json", folder / "model-00002-of-00002.safetensors"
    outside = save_folder(tmp_path / "outside", {"x": SCALE}) / "model.safetensors"
    for path, content, named in [
        (index, json.dumps({"weight_map": {"x": "../outside/model.safetensors"}}).encode(), "outside its folder"),
        (index, json.dumps({"weight_map": {"x": str(outside)}}).encode(), "outside its folder"),
        (index, json.dumps({"weight_map": {"x": shard.name}}).encode(), "lists x"),
        (index, json.dumps({"weight_map": {"x": "gone.safetensors"}}).encode(), "missing"),
        (index, b"[]", "JSON"),
        (folder / "config.json", b"{", "config.json is not JSON"),
        (shard, shard.read_bytes()[:-1], shard.name),
        (shard, b"", "empty"),
    ]:
        whole = path.read_bytes()
        path.write_bytes(content)
        with pytest.raises(fk.ValidationError, match=named):
            fk.open_checkpoint(folder)
        path.write_bytes(whole)
    index.unlink(), shard.unlink()
    with pytest.raises(fk.ValidationError, match="1 of its 2 shards"):
        fk.open_checkpoint(folder)


def random_blocks(rng, kind, shape):
    """Bytes below 120 make any float16 among them finite."""
    return rng.integers(0, 120, gguf.quant_shape_to_byte_shape(shape, kind), np.uint8), kind


VALUES = [
    ("text", "héllo", ValueType.STRING),
    ("tokens", ["a", "", "ü"], ValueType.ARRAY),
    ("scores", [0.5, 2.0], ValueType.ARRAY),
    ("nested", [[1, 2], [3]], ValueType.ARRAY),
    ("flag", True, ValueType.BOOL),
    ("general.alignment", 128, ValueType.UINT32),
]


@pytest.mark.parametrize("name", "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 BF16".split())  # noqa: SIM905
def test_gguf_reads_as_its_package_does(name, tmp_path, rng):
    blocks = random_blocks(rng, TensorType[name], (2, 3, 512))
    with fk.open_checkpoint(save_gguf(tmp_path / "x.gguf", {"norm": SCALE[:3, 0], "w": blocks}, VALUES)) as checkpoint:
        assert checkpoint.metadata == {"general.architecture": "llama"} | {key: value for key, value, _ in VALUES}
        assert_array_equal(real(checkpoint["w"]), gguf.dequantize(*blocks))


def test_a_split_gguf_is_one_checkpoint(tmp_path):
    tensors = {f"blk.{n}.ffn_up.weight": np.full((2, 32), n, F32) for n in range(3)}
    save_gguf(tmp_path / "x.gguf", tensors, split_max_tensors=2)
    first = tmp_path / "x-00001-of-00002.gguf"
    for path in first, convert(first, "float16"):
        assert {name: x[0, 0] for name, x in fk.open_checkpoint(path).items()} == {
            n: x[0, 0] for n, x in tensors.items()
        }
    (tmp_path / "x-00002-of-00002.gguf").unlink()
    with pytest.raises(fk.ValidationError, match=r"00002-of-00002\.gguf is missing"):
        fk.open_checkpoint(first)


@pytest.mark.parametrize("step", [7, pytest.param(1, marks=pytest.mark.full)])
def test_another_or_a_damaged_gguf_is_refused(tmp_path, rng, step):
    path = save_gguf(tmp_path / "x.gguf", {"w": random_blocks(rng, TensorType.IQ2_XS, (2, 256))})
    with pytest.raises(fk.ValidationError, match="IQ2_XS"):
        fk.open_checkpoint(path)
    with pytest.raises(fk.ValidationError, match="big-endian"):
        fk.open_checkpoint(save_gguf(path, {"w": SCALE}, endianess=gguf.GGUFEndian.BIG))
    whole = save_gguf(path, {"w": random_blocks(rng, TensorType.Q8_0, (64, 32))}, VALUES).read_bytes()
    for at in range(0, 400, step):
        path.write_bytes(whole[:at])
        with pytest.raises(fk.ValidationError):
            fk.open_checkpoint(path)
        path.write_bytes(whole[:at] + b"\xff" + whole[at + 1 :])
        try:
            checkpoint = fk.open_checkpoint(path)
        except fk.ValidationError:
            continue
        with checkpoint:  # Windows cannot overwrite a file that is mapped.
            assert len(dict(checkpoint)) == 1 and len(dict(checkpoint.metadata)) == 7
