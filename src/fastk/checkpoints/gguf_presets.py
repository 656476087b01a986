"""Which type each tensor of a GGUF file gets, as llama.cpp's `llama-quantize` and its converter choose."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fastk.checkpoints import layers
from fastk.checkpoints.checkpoint import Weight

#: Preset -> the type of most of its matrices.
PRESETS = {
    **{name: name for name in ("q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q2_k", "q6_k", "iq4_nl", "iq4_xs")},
    **{f"q{bits}_k_{size}": f"q{bits}_k" for bits, sizes in {3: "sml", 4: "sm", 5: "sm"}.items() for size in sizes},
}
ALIASES = {f"q{bits}_k": f"q{bits}_k_m" for bits in (3, 4, 5)}
#: For each type with blocks of 256, the one with blocks of 32 that takes its place where 256 does not divide a width.
FALLBACKS = {"q2_k": "q4_0", "q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0", "iq4_xs": "iq4_nl"}

#: The kinds of matrix that presets treat differently, by patterns of their names.
_KINDS = {
    "head": r"^output\.weight$",
    "embedding": r"^(per_layer_)?token_embd\.weight$",
    "value": r"attn_(v|qkv|qkv_gate|kv_b)\.weight",
    "key": r"attn_k\.weight",
    "output": r"attn_output\.weight",
    "down": r"ffn_down",
}


class _Matrix(NamedTuple):
    """What the rules ask about one matrix and its model."""

    #: Its `number` among the `total` of its kind, counted from 0 at the model's input.
    number: int
    total: int
    is_falcon: bool
    has_8_experts: bool
    #: Whether four or more heads share their keys and values, which makes those matrices cheap to keep precise.
    is_grouped: bool
    is_70b: bool
    has_imatrix: bool

    def in_first(self, parts: int) -> bool:
        return self.number < self.total // parts

    @property
    def is_favoured(self) -> bool:
        """The first and last eighths, and every third one between them."""
        return self.in_first(8) or self.number >= 7 * self.total // 8 or (self.number - self.total // 8) % 3 == 2


#: Where a matrix differs from its preset's type: kind, presets (a pattern), type, and when. The last that applies wins.
_RULES: tuple[tuple[str, str, str, Callable[[_Matrix], bool]], ...] = (
    ("head", "(?!q8_0).*", "q6_k", lambda m: True),
    ("head", ".*", "q8_0", lambda m: m.is_falcon),
    ("value", "q2_k", "q3_k", lambda m: True),
    ("value", "q2_k", "q4_k", lambda m: m.is_grouped),
    ("value", "q3_k_m", "q4_k", lambda m: True),
    ("value", "q3_k_m", "q5_k", lambda m: m.number < 2),
    ("value", "q3_k_l", "q5_k", lambda m: True),
    ("value", "q4_k_s", "q5_k", lambda m: m.number < 4),
    ("value", "iq4.*", "q5_k", lambda m: m.is_grouped),
    ("value", "q[234]_k.*", "q5_k", lambda m: m.is_70b),
    ("value", "q[45]_k_m", "q6_k", lambda m: m.is_favoured),
    ("value", ".*", "q8_0", lambda m: m.has_8_experts),
    ("key", ".*", "q8_0", lambda m: m.has_8_experts),
    ("output", "q2_k", "q3_k", lambda m: not m.is_falcon),
    ("output", "q3_k_m", "q4_k", lambda m: not m.is_falcon),
    ("output", "q3_k_l", "q4_k", lambda m: m.is_falcon),
    ("output", "q3_k_l", "q5_k", lambda m: not m.is_falcon and not m.has_8_experts),
    ("output", "q2_k|q[34]_k_[sm]|iq4.*", "q5_k", lambda m: not m.is_falcon and m.has_8_experts),
    ("down", "q2_k", "q3_k", lambda m: True),
    ("down", "q3_k_m", "q4_k", lambda m: not m.is_falcon or m.is_favoured),
    ("down", "q3_k_m", "q5_k", lambda m: m.in_first(16)),
    ("down", "q3_k_l", "q4_k", lambda m: m.is_falcon),
    ("down", "q3_k_l", "q5_k", lambda m: not m.is_falcon),
    ("down", "q4_k_s", "q5_k", lambda m: not m.is_falcon and m.in_first(8)),
    ("down", "q[45]_k_m", "q6_k", lambda m: m.is_favoured),
    ("down", "q4_k_m", "q5_k", lambda m: m.is_falcon and m.is_favoured and not m.in_first(16)),
    ("down", "iq4.*", "q5_k", lambda m: m.in_first(8) and not m.has_imatrix),
    ("down", "q4_0", "q4_1", lambda m: m.in_first(8) and m.has_imatrix),
    ("down", "q5_0", "q5_1", lambda m: m.in_first(8) and m.has_imatrix),
)
#: The architectures that llama.cpp takes for models of 70 billion weights when they have this many layers.
_LAYERS_OF_70B = {"llama": 80, "qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68}
#: Matrices that have 8 bits in every preset, by architecture.
_IN_8_BITS = {"glm5-next": r"attn_q_[ab]|nextn\.eh_proj", "muse-spark": r"ffn_latent|attn_gate\.weight"}

_SENSITIVE = "small and sensitive, so llama.cpp keeps it"
#: The matrices that keep their type. ggml adds, scales by, transposes or convolves with those that are not linear.
_PROTECTED = {
    layers.ROUTER: r"ffn_gate_(inp|tid2eid)|ffn_router_",
    layers.NOT_LINEAR: r"(norm|conv)[^.]*(\.\d+)?\.weight$|\.dw\.|_clip\.|lerp|pos(ition)?_emb|patch_(embd|merger)"
    r"|token_types|rel_b|rel_pos|codebook|engram_gate|time_mix_(first|[wvag]\d|decay)",
    _SENSITIVE: r"altup|laurel|per_layer_model_proj|indexer\.([qk]_)?proj|(\b|_)hc_",
}
#: More of the last kind, by architecture.
_SENSITIVE_IN = {
    "limite": r"attn_(ve_)?gate\.|mudd_",
    "inkling2": r"_res_query\.|\.loop_",
    "inkling2_loop": r"_res_query\.|\.loop_|_ctrl_",
    "metis16": r"^(depth_mem|cont)_|stream_embd|attn_pass_lora|ffn_exp_embd",
    "kimi-k31": r"indexer\.attn_(q_b|k)",
    "glm5-next": r"indexer\.attn_(q_b|k)|indexer_compressor_|ssm_([fg]_[ab]|beta)\.|attn_(kv_a_mqa|[kv]_b)\.",
    "vllm-decision2": r"^decision\.",
}
#: In the file of an image or audio encoder, each model uses its other matrices in ways of its own.
_IN_ENCODER_BLOCK = re.compile(r"[va]\.(\w+\.)?blk\.\d+\.(attn_(q|k|v|qkv|out)|ffn_(up|gate|down)(_1)?)\.weight")


def why_protected(name: str, weight: Weight, architecture: str) -> str | None:
    """The reason why llama.cpp needs this tensor in the type that it has, if there is one."""
    if math.prod(weight.shape[:-1]) < 2:
        return layers.VECTOR
    if not name.endswith("weight") or not weight.size:
        return layers.NOT_LINEAR
    if architecture == "clip" and not _IN_ENCODER_BLOCK.fullmatch(name):
        return "outside the blocks of an image or audio encoder"
    if architecture in _SENSITIVE_IN and re.search(_SENSITIVE_IN[architecture], name):
        return _SENSITIVE
    return next((reason for reason, pattern in _PROTECTED.items() if re.search(pattern, name)), None)


def kind_of(name: str) -> str | None:
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, name)), None)


def types_of(
    preset: str, weights: Mapping[str, Weight], metadata: Mapping[str, Any], *, has_imatrix: bool
) -> dict[str, str]:
    """The type of each matrix that is not protected, before any fallback for its width."""
    architecture = str(metadata.get("general.architecture"))

    def setting(key: str, default: int) -> int:
        value = metadata.get(f"{architecture}.{key}")
        value = value[0] if isinstance(value, list) and value else value  # One for each layer.
        return value if isinstance(value, int) else default

    totals = Counter(map(kind_of, weights))
    depth, experts = setting("block_count", totals["down"]), setting("expert_count", 0)
    heads = setting("attention.head_count", 0)
    shared_heads = setting("attention.head_count_kv", heads)
    is_70b = _LAYERS_OF_70B.get(architecture) == depth and (architecture != "llama" or heads != shared_heads)
    model = architecture == "falcon", experts == 8, heads >= 4 * shared_heads > 0, is_70b, has_imatrix

    types, seen = {}, Counter[str | None]()
    for layer, name in sorted((_layer(name), name) for name in weights):
        if why_protected(name, weights[name], architecture):
            continue
        kind = kind_of(name)
        if kind == "embedding" and not totals["head"]:  # It serves as the head too.
            kind = "head"
        # With experts, a layer may have several down projections.
        index = layer if kind == "down" and experts > 1 else seen[kind]
        matrix = _Matrix(index, depth if kind == "down" else totals[kind], *model)
        seen[kind] += 1
        types[name] = PRESETS[preset]
        for rule_kind, presets, rule_type, applies in _RULES:
            if rule_kind == kind and re.fullmatch(presets, preset) and applies(matrix):
                types[name] = rule_type
        if architecture in _IN_8_BITS and re.search(_IN_8_BITS[architecture], name):
            types[name] = "q8_0"
    return types


def _layer(name: str) -> int:
    return int(match[1]) if (match := re.match(r"blk\.(\d+)\.", name)) else -1
