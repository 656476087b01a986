"""Telling from its name what a tensor does in its model, and which layers a server fuses into one."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from fastk.core.status import ValidationError

EMBEDDING, HEAD, ROUTER, NOT_LINEAR = "embedding", "output head", "router", "not a linear layer's weight"
VECTOR, TOWER = "norm, bias or other vector", "a language model's image or audio encoder"
#: Matches the layers of such an encoder. It is small and sensitive, and some do not load with packed weights.
IN_TOWER = r"(.*\.)?(vision_tower|vision_model|vision_encoder|visual|audio_tower)\."

#: The matrices that stay as they are, by patterns of their layers' names in transformers and in GGUF.
_ROLES = {
    EMBEDDING: r"(emb[^.]*|^shared|\b(wte|wpe|token_types|codebook|relative_attention_bias|attn_rel_b))(\.\d+)?$",
    HEAD: r"\blm_head\b|^output$|^head$",
    ROUTER: r"\b(gate|gate\.wg|shared_expert_gate|ffn_gate_inp\w*)$|\brouter\b",
    NOT_LINEAR: r"norm[^.]*$|conv(1d\w*)?$",
}
_BESIDE_QKV = "b_proj", "f_a_proj", "g_a_proj", "g_proj", "output_gate_proj", "index_q_proj", "index_k_proj"
#: Layers that vLLM or diffusers joins into one matrix, in this order. It then has one scheme and one tensor scale.
_FUSED = (
    ("q_proj", "k_proj", "v_proj", *_BESIDE_QKV),
    ("query", "key", "value"),
    ("query_net", "key_net", "value_net"),
    ("key_proj", "value_proj"),
    ("wq", "wk", "wv", "weights_proj"),
    ("wq_du", "wk_dv", "wv_dv", "wr_du"),
    ("q", "k", "v"),
    ("linear_q", "linear_k", "linear_v"),
    ("to_q", "to_k", "to_v"),
    ("add_q_proj", "add_k_proj", "add_v_proj"),
    ("gate_proj", "up_proj", "dense_h_to_4h"),
    ("w1", "w3"),
    ("fc1", "fc3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv", "wgate"),
    ("key_value_projection", "key_gate_projection"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_FUSED_AS = {layer: (layers[0], place) for layers in _FUSED for place, layer in enumerate(layers)}
#: Matches the matrices of LoRA and its kin, as PEFT, diffusers and kohya name them.
IN_ADAPTER = r"\b(lora_(A|B|up|down|mid|embedding_[AB])|lora\.(up|down)|hada_w\w+|lokr_w\w+)\b"


def layer_of(name: str) -> str:
    return name.removesuffix(".weight")


def role(name: str, shape: Sequence[int]) -> str | None:
    """What the tensor is, unless it may be a linear layer's weight."""
    if len(shape) < 2:
        return VECTOR
    return next((role for role, pattern in _ROLES.items() if re.search(pattern, layer_of(name))), None)


def fused(names: Iterable[str]) -> list[list[str]]:
    """The names, with those together and in order that a server fuses."""
    groups = defaultdict(list)
    for name in names:
        parent, _, layer = layer_of(name).rpartition(".")
        first, place = _FUSED_AS.get(layer, (layer, 0))
        groups[parent, first].append((place, name))
    return [[name for _, name in sorted(group)] for group in groups.values()]


def matching(patterns: Iterable[str], names: Sequence[str], option: str) -> set[str]:
    """The names in which a pattern occurs. One that occurs nowhere is probably misspelt, and is refused."""
    found = set()
    for pattern in patterns:
        matches = _matcher(pattern, option)
        if not (hits := {name for name in names if matches(name) or matches(layer_of(name))}):
            raise ValidationError(f"{option} {pattern} matches no tensor; `fastk inspect` lists their names")
        found |= hits
    return found


def _matcher(pattern: str, option: str) -> Callable[[str], object]:
    if pattern.startswith("re:"):
        try:
            return re.compile(pattern.removeprefix("re:")).match
        except re.error as error:
            raise ValidationError(f"{option} {pattern} is not a regular expression ({error})") from None
    rest = "[!0-9]*" if pattern[-1:].isdigit() else "*"  # So that layers.1 is not also layers.10.
    return lambda name: fnmatch.fnmatchcase(name + ".", f"*{pattern}{rest}")
