"""The schemes that have names."""

from fastk.core.data_type import DataType
from fastk.core.status import ValidationError
from fastk.quantization.schemes.gguf import GGUF_SCHEMES
from fastk.quantization.schemes.scales import E4M3, E8M0
from fastk.quantization.schemes.scheme import Scheme

#: Quantiles of the normal distribution, from Dettmers et al., "QLoRA: Efficient Finetuning of Quantized LLMs", 2023.
_NORMAL_FLOATS = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip

SCHEMES = {
    str(scheme): scheme
    for scheme in (
        Scheme("int8", "row", name="int8"),
        Scheme(E4M3, "row", name="fp8"),
        Scheme(E4M3, (128, 128), name="fp8_block"),
        Scheme("int4", 128, None, peak=7.5, name="int4"),
        Scheme(DataType.F4_E2M1FN, 32, E8M0, name="mxfp4"),
        Scheme(DataType.F6_E2M3FN, 32, E8M0, name="mxfp6_e2m3"),
        Scheme(DataType.F6_E3M2FN, 32, E8M0, name="mxfp6_e3m2"),
        Scheme(E4M3, 32, E8M0, name="mxfp8"),
        Scheme(DataType.F8_E5M2, 32, E8M0, name="mxfp8_e5m2"),
        Scheme("int8", 32, E8M0, name="mxint8"),
        Scheme(DataType.F4_E2M1FN, 16, E4M3, tensor_scale="multiplies", name="nvfp4"),
        Scheme(_NORMAL_FLOATS, 64, name="nf4"),
        *GGUF_SCHEMES,
    )
}


def get_scheme(name: str | Scheme) -> Scheme:
    """The scheme of this name, in either case.

    >>> get_scheme("mxfp4")
    Scheme('float4_e2m1fn', (32,), 'float8_e8m0fnu', name='mxfp4')
    """
    if isinstance(name, Scheme):
        return name
    if isinstance(name, str) and name.lower() in SCHEMES:
        return SCHEMES[name.lower()]
    raise ValidationError(f"the scheme {name!r} is unknown; use a Scheme, or one of {', '.join(SCHEMES)}")
