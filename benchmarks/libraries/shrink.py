"""Make a transformers configuration small, by the names of its fields."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

VOCABULARY = 64
POSITIONS = 20
WINDOW = 4
SIDE = 32


class Recipe(NamedTuple):
    width: int
    heads: int
    layers: int
    keeps_lengths: bool = False  # of windows, tables and images, where other fields depend on them
    keeps_widths: bool = False


#: Tried in turn. Some architectures need wider heads, and some a few layers to have one of each kind.
RECIPES = (
    Recipe(16, 2, 1),
    Recipe(64, 2, 2),
    Recipe(96, 4, 4, keeps_lengths=True),
    Recipe(256, 2, 2, keeps_lengths=True),
    Recipe(32, 2, 12),
    Recipe(256, 2, 1, keeps_lengths=True, keeps_widths=True),
)

LAYERS = r"(.*_)?(layers?|depth|num_blocks)|n_?layers?"
LAYER_KINDS = ("layer_types", "layers_block_type", "mlp_layer_types", "attn_layers")
#: Some configurations leave these None, though their model needs a number. Each gets the most that it may be.
NEEDED = (
    "vocab_size",
    "num_key_value_heads",
    "head_dim",
    "n_routed_experts",
    "n_shared_experts",
    "num_experts_per_tok",
)
UNSET = 1024
LENGTHS = {
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len(gth)?|max_(source|target)_positions": POSITIONS,
    r"(sliding|attention)_window(_size)?|(attention_|mamba_)?chunk_size|block_size|local_attention": WINDOW,
    r"image_size": SIDE,
    r"patch_size": 8,
}


def shrink(config: PreTrainedConfig, recipe: Recipe) -> PreTrainedConfig:
    """Fields that the class derives from others are left for it to derive again."""
    kind = type(config)
    given = _given(config)
    layers = getattr(config, "num_hidden_layers", None)
    changed = {name: _smaller(name, value, recipe) for name, value in given.items()}
    changed |= {name: _smaller(name, UNSET, recipe) for name in NEEDED if vars(config).get(name, 0) is None}
    if isinstance(layers, int):
        changed |= _fewer_layers(config, given, layers, recipe)
    for name in kind.sub_configs:
        if isinstance(part := getattr(config, name, None), PreTrainedConfig):
            changed[name] = shrink(part, recipe)
    try:
        return kind(**changed)
    except (TypeError, AttributeError):  # some take their parts only as dictionaries
        return kind(**{k: v.to_dict() if isinstance(v, PreTrainedConfig) else v for k, v in changed.items()})


def _given(config: PreTrainedConfig) -> dict[str, Any]:
    """The fields that have a default of their own, or that a parent configuration has set."""
    plain = config
    with contextlib.suppress(Exception):
        plain = type(config)()
    inherited = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    given = {}
    for field in dataclasses.fields(config):
        value = vars(config).get(field.name)
        if field.name in type(config).sub_configs and isinstance(value, PreTrainedConfig):
            continue  # `shrink` takes each part in turn
        is_derived = field.default is None and value == vars(plain).get(field.name)
        if field.init and field.name not in inherited and value is not None and not is_derived:
            given[field.name] = value
    if hasattr(config, "out_indices") and hasattr(config, "depths"):
        given["out_indices"] = list(config.out_indices)
    for name in ("pad_token_id", "decoder_start_token_id"):
        if getattr(config, name, 0) is None:
            given[name] = 0
    return {name: value for name, value in given.items() if not name.startswith("_")}


def _sizes(recipe: Recipe) -> dict[str, int]:
    """The most that a field may be, by a pattern for its name. The first that matches counts."""
    if recipe.keeps_widths:
        return {r".*vocab_size.*": VOCABULARY, LAYERS: recipe.layers}
    head = recipe.width // recipe.heads
    sizes = {
        r"first_k_dense_replace|num_dense_layers|num_kv_shared_layers|num_nextn_predict_layers": 0,
        r".*vocab_size.*": VOCABULARY,
        r"qk_(rope|nope)_head_dim|rotary_dim": head // 2,
        r".*head_(dim|size)|d_kv|d_head|dim_head|kv_channels": head,
        r"(.*_)?n?_?heads?|num_query_groups": recipe.heads,
        r".*experts_per_tok.*|(moe_)?top_?k(_experts)?|moe_k|num_selected_experts": 2,
        r"n_groups?|topk_group|.*shared_experts?|mamba_n_groups|(mamba_)?expand": 1,
        r".*experts": 4,
        r".*(intermediate|ffn|ff|inner|feed_?forward|mlp)(_hidden)?(_size|_dim)?(_mlp)?|dff": recipe.width * 3 // 4,
        r".*(hidden|embed|embedding|embeddings|projection|proj|model|feature)_(size|dim)|.*lora_rank": recipe.width,
        r"d_model|n_embd|d_embed|dim|emb_dim|mamba_d_ssm|hidden_size_.*|num_conv_pos_embeddings": recipe.width,
        r"upsample_initial_channel": recipe.width,
        r".*state_size|.*d_state|num_conv_pos_embedding_groups": 4,
        r"num_queries|num_detection_tokens|num_latents|index_topk": 6,
        LAYERS: recipe.layers,
    }
    return sizes if recipe.keeps_lengths else LENGTHS | sizes


def _smaller(name: str, value: Any, recipe: Recipe) -> Any:
    if isinstance(value, (list, tuple)) and value and all(type(item) is int for item in value):
        return type(value)(_smaller_stages(name, list(value), recipe))
    if type(value) is not int:
        return value
    if re.fullmatch(r".*(token_id|token_index|_index|_idx)", name):
        return value if value < VOCABULARY else _special_token(value)
    most = next((most for pattern, most in _sizes(recipe).items() if re.fullmatch(pattern, name)), value)
    return min(value, most)


def _special_token(token: int) -> int:
    """In the top half of the vocabulary, which generated text does not use."""
    return VOCABULARY // 2 + token % (VOCABULARY // 2)


def _smaller_stages(name: str, values: list[int], recipe: Recipe) -> list[int]:
    if re.fullmatch(r"depths?|.*num_blocks|block_sizes|num_block_repeats|stage_numb_of_layers", name):
        return [min(value, recipe.layers) for value in values]
    if recipe.keeps_widths and not name.endswith("token_id"):
        return values
    if name == "conv_dim":
        return [recipe.width] * len(values)
    if name.endswith("token_id"):
        return [_special_token(value) for value in values]
    if re.fullmatch(r"num_(attention_)?heads", name):
        return [min(value, recipe.heads) for value in values]
    if name in ("image_size", "patch_size"):
        return [_smaller(name, value, recipe) for value in values]
    return values


def _fewer_layers(config: PreTrainedConfig, given: dict[str, Any], layers: int, recipe: Recipe) -> dict[str, Any]:
    """Keep one layer of each kind, and cut every list that has an item for each layer."""
    fields = {field.name for field in dataclasses.fields(config)}
    lists = {name: vars(config).get(name) for name in (*given, *LAYER_KINDS) if name in fields}
    lists = {name: value for name, value in lists.items() if isinstance(value, (list, tuple)) and len(value) == layers}
    kinds = list(zip(*(lists[name] for name in LAYER_KINDS if name in lists), strict=True))
    count = type(config).attribute_map.get("num_hidden_layers", "num_hidden_layers")
    if count not in given or not lists:
        return {}
    kept = {kinds.index(kind) for kind in kinds} | set(range(min(recipe.layers, layers)))
    cut = {name: [_smaller(name, value[index], recipe) for index in sorted(kept)] for name, value in lists.items()}
    return {count: len(kept), **cut}
