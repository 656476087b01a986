"""Finding the quantized weights among the arrays into which other programs split them.

| Arrays, after the weight's name | Written by |
|---|---|
| `_packed` int32, `_scale`, `_shape`, `_zero_point` | compressed-tensors, for integers |
| `_packed` uint8, `_scale`, `_global_scale` | compressed-tensors, for NVFP4 and MXFP4 |
| the name itself, `_scale`, `_zero_point` | compressed-tensors and ModelOpt, for codes of a byte |
| the name itself, `_scale`, `_scale_2` | ModelOpt, for NVFP4 |
| the name itself, and `_scale_inv` or the layer's `.scale` | DeepSeek and transformers, for fp8 and MXFP4 |
| `_blocks`, `_scales` | gpt-oss, for MXFP4 |
"""

import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from fastk.checkpoints.checkpoint import FLOATS, TransposedWeight, Weight
from fastk.checkpoints.declarations import COMFY_TENSOR, Declaration
from fastk.core.arrays import Array
from fastk.core.status import ValidationError
from fastk.core.tensors import QTensor
from fastk.quantization.schemes.named import get_scheme
from fastk.quantization.schemes.scheme import Scheme

_E4M3, _E8M0 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e8m0fnu)
#: Endings of names that give away a layout which fastk does not read.
_FOREIGN = {
    r"\.g_idx": "GPTQ",
    r"\.(qweight|qzeros)": "GPTQ or AWQ",
    r"\.(absmax|quant_map|SCB|quant_state\.\w+)": "bitsandbytes",
    r"\.W_q": "HQQ",
    r"\.trellis": "EXL3",
    r"\.q_weight": "EXL2",
    r"\._weight_qdata": "torchao",
    r"\.pre_quant_scale": "ModelOpt's AWQ or SmoothQuant",
    r"\.weight_g_idx": "compressed-tensors' reordered groups (actorder)",
    r"\.bitmask": "compressed-tensors' sparse bitmask",
    r"\.scale_weight": "ComfyUI's scaled fp8",
    r"\.weight\._data": "Quanto",
}
_ANY_FOREIGN = re.compile(f"({'|'.join(_FOREIGN)})$")
#: Endings of other arrays that a quantized layer may have. The last two are buffers of I-BERT.
_HARMLESS = "bias", COMFY_TENSOR, "_extra_state", "kv_cache_scale", "_integer", "_scaling_factor"
#: The scales of activations and of the key-value cache, which do not change a weight's values.
_OLD_SCALE = re.compile(
    r"(.*)\.(?:(input|output|activation|weight)|[qkv]|kv)_(?:global_)?(?:scale|scale_ub|zero_point|amax)"
)


class _Parts:
    """The arrays of one weight, by the suffixes that they add to its name. It records which were read."""

    def __init__(self, name: str, arrays: Mapping[str, Array]) -> None:
        self.name, self._arrays, self.taken = name, arrays, dict[str, Array]()

    def get(self, suffix: str) -> Array | None:
        return self[suffix] if self.name + suffix in self._arrays else None

    def __getitem__(self, suffix: str) -> Array:
        if self.name + suffix not in self._arrays:
            raise ValidationError(f"{self.name}{suffix} is missing")
        return self.taken.setdefault(self.name + suffix, self._arrays[self.name + suffix])


_Assembler = Callable[[_Parts, Declaration], Weight]


def assembled(stored: Mapping[str, Weight], declared: Declaration) -> Iterator[tuple[str, str, Weight]]:
    """For each tensor of the model: its name, the name of the stored array that has its codes, and the tensor."""
    arrays = {key: _array(key, weight) for key, weight in stored.items()}
    for key in filter(_ANY_FOREIGN.search, arrays):
        method = next(method for ending, method in _FOREIGN.items() if re.search(ending + "$", key))
        raise ValidationError(f"{key} shows the layout of {method}, which fastk does not read")
    arrays = {_usual_key(key, arrays, declared): array for key, array in arrays.items()}
    rest, quantized = dict(arrays), set()
    for key, array in arrays.items():
        if found := _recognized(key, array, arrays):
            name, read = found
            if declared.unknown_key:
                raise ValidationError(f"its header's {declared.unknown_key} declares a layout that fastk does not know")
            if name != key and name in arrays:
                raise ValidationError(f"it has both {name} and {key}")
            parts = _Parts(name, arrays)
            try:
                weight = read(parts, declared)
            except ValidationError as error:
                raise ValidationError(f"{name} is damaged, or in a layout that fastk does not read: {error}") from None
            for each in parts.taken:
                rest.pop(each, None)
            quantized.add(name)
            yield name, key, weight
    _refuse_stray_codes(rest, declared)
    _refuse_unknown_parts(rest, quantized)
    yield from ((key, key, stored[key]) for key in rest)


def is_old_scale(name: str, weights: Mapping[str, Weight], declared: Declaration) -> bool:
    """Whether a tensor only serves the model's present quantization.

    A model's own parameter may have such a name too. So the scale of a layer's input, output or weight counts only
    beside that layer's matrix, and the scale of a cache only if its last axis has one element.
    """
    if name not in weights or not (match := _OLD_SCALE.fullmatch(name)):
        return name.endswith(COMFY_TENSOR)
    matrix = weights.get(f"{match[1]}.weight")
    if not declared.method and (matrix is None or matrix.is_float):
        return False
    return bool(matrix and len(matrix.shape) > 1) if match[2] else weights[name].shape[-1:] in ((), (1,))


def _usual_key(key: str, arrays: Mapping[str, Array], declared: Declaration) -> str:
    """DeepSeek-V4 calls a layer's `weight_scale_inv` just `scale`, as other models call parameters of their own."""
    layer, _, last = key.rpartition(".")
    codes, usual = arrays.get(f"{layer}.weight"), f"{layer}.weight_scale_inv"
    if last != "scale" or codes is None or codes.itemsize > 1 or codes.ndim < 2 or usual in arrays:
        return key
    is_certain = declared.method == "fp8" or (arrays[key].dtype == _E8M0 and codes.dtype == _E4M3)
    return usual if is_certain else key


def _array(key: str, weight: Weight) -> Array:
    """The array of a stored tensor. Zeros stand in for a type of under a byte, which no quantized layout uses."""
    try:
        if weight.nbytes < weight.size:
            return np.broadcast_to(np.zeros((), str(weight.storage)), weight.shape)
        return np.asarray(weight.tensor())
    except ValueError as error:
        raise ValidationError(f"{key} does not make an array of shape {weight.shape} ({error})") from None


def _recognized(key: str, array: Array, arrays: Mapping[str, Array]) -> tuple[str, _Assembler] | None:
    """If this array holds the codes of a weight: that weight's name, and the function that assembles it."""
    if key.endswith("weight_packed"):
        return key.removesuffix("_packed"), _packed_integers if array.dtype == np.int32 else _packed_floats
    if array.dtype.itemsize > 1 or array.ndim < 2:
        return None
    if key.endswith("_blocks") and key.removesuffix("_blocks") + "_scales" in arrays:
        return key.removesuffix("_blocks"), _blocks_and_scales
    if f"{key}_scale_2" in arrays:
        return key, _modelopt_nvfp4
    if f"{key}_scale" in arrays or f"{key}_scale_inv" in arrays:
        return key, _bytes
    return None


def _refuse_stray_codes(arrays: Mapping[str, Array], declared: Declaration) -> None:
    """Codes whose scales were not recognized must not pass for values."""
    scaled = {key.rpartition(".")[0]: key for key in arrays if "scale" in key.rpartition(".")[2]}
    for key, array in arrays.items():
        is_narrow = array.dtype.name not in (*FLOATS, "bool", "int64", "complex64")
        if is_narrow and array.ndim > 1 and not re.search(r"(bias|mask|scales?|scale_inv)$", key):
            layer = key.rpartition(".")[0]
            if layer and layer in scaled:
                raise ValidationError(f"{key} and {scaled[layer]} are in a quantized layout that fastk does not know")
            if declared.method and key.endswith("weight"):
                raise ValidationError(f"{key} holds {array.dtype} codes, but its scale is missing")
        if re.search(r"weight_scale(_inv)?$", key) and key.rpartition("_scale")[0] not in arrays:
            raise ValidationError(f"{key} is there without its weight; name the folder with all of its shards")


def _refuse_unknown_parts(others: Iterable[str], quantized: Container[str]) -> None:
    """Another array in a quantized layer may be a rotation, a correction or a factor that changes its values."""
    for key in others:
        layer, last = re.split(r"\.(?=weight[._]|[^.]*$)", f".{key}", maxsplit=1)
        is_known = last.endswith(_HARMLESS) or _OLD_SCALE.fullmatch(key)
        if f"{layer[1:]}.weight" in quantized and not is_known:
            raise ValidationError(f"{key} shows a quantized layout that fastk does not know")


def _expect(array: Array, dtype: Any, what: str) -> Array:
    if array.dtype != dtype:
        raise ValidationError(f"its {what} are {array.dtype}, not {np.dtype(dtype)}")
    return array


def _as_e8m0(scale: Array) -> Array:
    return scale if scale.dtype == _E8M0 else _expect(scale, np.uint8, "scales").view(_E8M0)


def _nibbles(codes: Array, scheme: Scheme, scale: Array, tensor_scale: Array | None = None) -> Weight:
    if not codes.ndim or (tensor_scale is not None and tensor_scale.size != 1):
        raise ValidationError("its codes are no matrix, or it has several tensor scales")
    shape = *codes.shape[:-1], 2 * codes.shape[-1]
    return Weight.of(QTensor.from_packed(scheme, shape, _expect(codes, np.uint8, "codes"), scale, None, tensor_scale))


def _packed_floats(parts: _Parts, declared: Declaration) -> Weight:
    if parts["_scale"].dtype != _E4M3:
        return _nibbles(parts["_packed"], get_scheme("mxfp4"), _as_e8m0(parts["_scale"]))
    scheme = get_scheme("nvfp4").replace(tensor_scale="divides", name="nvfp4")
    return _nibbles(parts["_packed"], scheme, parts["_scale"], parts["_global_scale"])


def _modelopt_nvfp4(parts: _Parts, declared: Declaration) -> Weight:
    return _nibbles(parts[""], get_scheme("nvfp4"), _expect(parts["_scale"], _E4M3, "scales"), parts["_scale_2"])


def _blocks_and_scales(parts: _Parts, declared: Declaration) -> Weight:
    *leading, blocks, block_bytes = parts["_blocks"].shape
    codes = parts["_blocks"].reshape(*leading, blocks * block_bytes)
    weight = _nibbles(codes, get_scheme("mxfp4"), _as_e8m0(parts["_scales"]))
    if len(weight.shape) != 3 or not parts.name.endswith(("gate_up_proj", "down_proj")):
        return weight
    experts, outputs, inputs = weight.shape  # The model's parameter has inputs before outputs.
    return TransposedWeight((experts, inputs, outputs), weight.storage, weight.nbytes, weight.tensor)


def _bytes(parts: _Parts, declared: Declaration) -> Weight:
    """Codes of int8 or a float8 type, under the weight's own name."""
    codes, is_float = parts[""], parts[""].dtype.name.startswith("float8")
    if codes.dtype == np.int8 and declared.method == "fp8":  # DeepSeek-V4's experts have two codes in each byte.
        return _nibbles(codes.view(np.uint8), get_scheme("mxfp4"), _as_e8m0(parts["_scale_inv"]))
    scale = parts["_scale_inv" if is_float and parts.get("_scale_inv") is not None else "_scale"]
    if not is_float:
        _expect(codes, np.int8, "codes")
    elif scale.dtype.itemsize == 1:
        scale = _as_e8m0(scale)
    if scale.dtype.name not in FLOATS and not is_float:
        raise ValidationError(f"its scales are {scale.dtype}")
    block, scale = _block_of(codes.shape, scale, declared)
    zero_point = parts.get("_zero_point")
    if zero_point is not None and is_float:
        if zero_point.astype(np.float32).any():
            raise ValidationError("its float codes have zero points")
        zero_point = None
    elif zero_point is not None and zero_point.size == scale.size:
        zero_point = _expect(zero_point, np.int8, "zero points").reshape(scale.shape)
    scheme = _scheme(codes.dtype, codes.dtype.name, block, scale, zero_point is not None)
    return Weight.of(QTensor.from_packed(scheme, codes.shape, codes.view(np.uint8), scale, zero_point))


def _packed_integers(parts: _Parts, declared: Declaration) -> Weight:
    """Integers in 32-bit words, from the lowest bits up. Codes and zero points count from the middle code."""
    words, extents = parts["_packed"], parts["_shape"]
    if extents.dtype.kind not in "iu" or extents.shape != (words.ndim,) or words.ndim < 2 or (extents < 1).any():
        raise ValidationError(f"its shape is given as {extents}")
    shape = tuple(extents.tolist())
    fitting = [bits for bits in declared.bits or (4, 8, 2, 3, 5, 6, 7) if -(-shape[-1] * bits // 32) == words.shape[-1]]
    if not fitting or (bits := fitting[0]) not in (4, 8):
        raise ValidationError(f"it has {fitting[0]}-bit codes" if fitting else f"its codes do not fill {shape}")
    block, scale = _block_of(shape, parts["_scale"], declared)
    zero_point = parts.get("_zero_point")
    scheme = _scheme(f"uint{bits}", f"int{bits}", block, scale, zero_point is not None)
    codes = words.view(np.uint8)[..., : scheme.row_bytes(shape[-1])]

    def tensor() -> QTensor:
        zeros = None if zero_point is None else _zero_points(zero_point, bits, scale.shape)
        return QTensor.from_packed(scheme, shape, codes, scale, zeros)

    return Weight(shape, Weight.of(tensor()).storage, sum(part.nbytes for part in parts.taken.values()), tensor)


def _zero_points(stored: Array, bits: int, shape: tuple[int, ...]) -> Array:
    """Unsigned zero points of this `shape`, from signed bytes or from words that are packed down the columns."""
    if stored.dtype == np.int8 and stored.size == np.prod(shape):
        return (stored.view(np.uint8) + np.uint8(1 << bits - 1)).reshape(shape)
    words = None if len(shape) < 2 else (*shape[:-2], -(-shape[-2] * bits // 32), shape[-1])
    if stored.dtype != np.int32 or stored.shape != words:
        raise ValidationError(f"its zero points are {stored.dtype} of shape {stored.shape}")
    shifts = np.arange(0, 32, bits, dtype=np.uint32)[:, None]
    fields: Array = stored.view(np.uint32)[..., None, :] >> shifts & (1 << bits) - 1
    return fields.astype(np.uint8).reshape(*shape[:-2], -1, shape[-1])[..., : shape[-2], :]


def _block_of(shape: tuple[int, ...], scale: Array, declared: Declaration) -> tuple[Any, Array]:
    """The block that gives a weight this many scales, and the scales in the shape for that block."""
    *leading, height, width = shape
    if scale.size == 1 and height > 1 and scale.ndim < 2:
        return "tensor", scale.reshape(())
    if scale.shape in (shape[:-1], (*shape[:-1], 1)) and (1, width) not in declared.blocks:
        return "row", scale.reshape(*shape[:-1], 1)
    if scale.ndim == len(shape) and list(scale.shape[:-2]) == leading and scale.size:
        rows, columns = scale.shape[-2:]
        exact = [(height // rows, width // columns)] if height % rows == width % columns == 0 < height * width else []
        # Several blocks may give this many scales. A declared one that divides the weight is the likeliest. Without any
        # declaration, only DeepSeek's 128 by 128 and rows or squares of a power of two are common enough to be sure of.
        plain = [each for each in exact if each[0] in (1, each[1]) and each[1].bit_count() == 1]
        blocks = sorted(declared.blocks, key=lambda each: each not in exact) or [(128, 128), *plain]
        for block in blocks:
            if (-(-height // block[0]), -(-width // block[1])) == (rows, columns):
                return block[1:] if block[0] == 1 else block, scale
    which = f"declared block, of {declared.blocks}," if declared.blocks else "block that is in use"
    raise ValidationError(f"no {which} gives {scale.shape} scales for the shape {shape}")


def _scheme(code_type: Any, code_name: str, block: Any, scale: Array, has_zero_point: bool) -> Scheme:
    """A scheme with fastk's name for the layout, or else a name that describes it."""
    usual = {
        ("int8", "row", False): "int8",
        ("int4", (128,), False): "int4",
        (_E4M3.name, "row", False): "fp8",
        (_E4M3.name, (128, 128), False): "fp8_block",
        (_E4M3.name, (32,), True): "mxfp8",
    }.get((code_name, block, scale.dtype == _E8M0))
    extent = block if isinstance(block, str) else "x".join(map(str, block))
    name = usual or f"{code_name.replace(_E4M3.name, 'fp8')} by {extent}"
    if usual == "mxfp8":
        return get_scheme(usual)
    name += " with zero points" * has_zero_point
    return Scheme(code_type, block, scale.dtype, zero_point=has_zero_point, name=name)
