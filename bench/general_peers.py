"""What JAX and NumKong do for each workload. JAX gets the whole formula, to compile as it sees fit."""


def _saturated(value, dtype):
    return f"jnp.clip({value}, jnp.iinfo('{dtype}').min, jnp.iinfo('{dtype}').max).astype('{dtype}')"


def _rounded(value, dtype):
    return _saturated(f"jnp.rint({value})", dtype)


def _real(name):
    return f"(({name}.astype('float32') - {name}_zero) * {name}_scale)"


def _quantized(value, dtype):
    return _saturated(f"jnp.rint({value} / out_scale) + out_zero", dtype)


_A, _B, _WIDE, _FLOAT = _real("a"), _real("b"), "a.astype('int32')", "a.astype('float32')"

JAX = {
    "mul_u8_255": _rounded(f"{_FLOAT} * b * (1 / 255)", "uint8"),
    "mul_q15": _saturated(f"({_WIDE} * b + 16384) >> 15", "int16"),
    "mul_u8": _saturated(f"{_WIDE} * b", "uint8"),
    "mul_s16": _saturated(f"{_WIDE} * b", "int16"),
    "mul_u8_to_s16": _saturated(f"{_WIDE} * b", "int16"),
    "add_u8": _saturated("a.astype('int16') + b", "uint8"),
    "add_s16": _saturated(f"{_WIDE} + b", "int16"),
    **dict.fromkeys(("mul_f16", "mul_bf16", "mul_f32", "mul_c64", "mul_s32_wrap", "mul_f8"), "a * b"),
    **dict.fromkeys(("add_f16", "add_f32"), "a + b"),
    "abs_c64": "abs(a)",
    "maximum_f32": "jnp.maximum(a, b)",
    "clamp_u8": "jnp.clip(a, 20, 200)",
    "where_f32": "jnp.where(a, b, c)",
    "cast_f32_u8": _rounded("a", "uint8"),
    "cast_f32_bf16": "a.astype('bfloat16')",
    "cast_f32_f8": "a.astype('float8_e4m3fn')",
    "cast_f8_f32": _FLOAT,
    "mul_qu8": _quantized(f"{_A} * {_B}", "uint8"),
    "mul_qs8": _quantized(f"{_A} * {_B}", "int8"),
    "add_qu8": _quantized(f"({_A} + {_B})", "uint8"),
    "add_qs8": _quantized(f"({_A} + {_B})", "int8"),
    "quantize_u8": _quantized("a", "uint8"),
    "quantize_last_axis": _quantized("a", "int8"),
    "quantize_first_axis": _quantized("a.T", "int8") + ".T",
    **dict.fromkeys(("dequantize_u8", "dequantize_last_axis"), _A),
    **dict.fromkeys(("requantize_s32", "requantize_last_axis", "requantize_litert"), _quantized(_A, "int8")),
    "requantize_first_axis": _quantized(_A.replace("a.astype", "a.T.astype"), "int8") + ".T",
    **{f"{name}_f32": f"jnp.{name}(a)" for name in ("exp", "log", "tanh", "sin", "cos")},
    **{f"{name}_f32": f"jnp.{name}(a, b)" for name in ("atan2", "pow")},
    "sigmoid_f32": "jax.nn.sigmoid(a)",
    "max_f32": "a.max()",
    "min_f32_first_axis": "a.min(0)",
    "min_f32_last_axis": "a.min(1)",
    "dot_u8": f"({_WIDE} * b).sum(1)",
    "fused_blend": f"(({_FLOAT} * c + b.astype('float32') * (255 - c)) * (1 / 255) + 0.5).astype('uint8')",
    "fused_normalize": _rounded("(a - shift) * gain", "int8"),
    "fused_q15_mix": _saturated(f"({_WIDE} * 23170 + b.astype('int32') * 16384 + 16384) >> 15", "int16"),
    "fused_f32": "jnp.maximum((a * b + c) * 0.5, 0)",
}

#: Its integer arithmetic saturates.
NUMKONG = {
    **dict.fromkeys(("add_u8", "add_s16", "add_f16", "add_f32"), "nk.add(a, b, out=out); out"),
    **dict.fromkeys(("mul_u8", "mul_s16", "mul_f16", "mul_f32", "mul_f64"), "nk.multiply(a, b, out=out); out"),
    "mul_u8_scalar": "nk.scale(a, alpha=b, out=out); out",
    "fused_q15_mix": "nk.blend(a, b, alpha=23170 / 32768, beta=0.5, out=out); out",
    "cast_f32_f16": "nk.astype(a, 'float16', out=out); out",
    "cast_u8_f32": "nk.astype(a, 'float32', out=out); out",
    **dict.fromkeys(("min_qu8", "minmax_qu8", "minmax_f32"), "nk.minmax(a)[0]"),
    **dict.fromkeys(("max_qu8", "max_f32"), "nk.max(a)"),
    "argmin_f32": "nk.argmin(a)",
    "argmax_qu8": "nk.argmax(a)",
    "sum_s16": "nk.sum(a)",
}
