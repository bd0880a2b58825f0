"""From a config.json to the caches that each pipeline stage keeps."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from reprlib import repr as brief
from typing import Any

from kvkeeper.client.planner.caches import Shard
from kvkeeper.client.planner.families import FAMILIES, TEXT_MODELS, Family
from kvkeeper.client.planner.options import Options
from kvkeeper.client.planner.quantization import SECTIONS
from kvkeeper.client.planner.schedules import FULL, LINEAR
from kvkeeper.client.planner.settings import Settings
from kvkeeper.config.geometry import is_attention
from kvkeeper.config.limits import check_limit
from kvkeeper.v1.config_pb2 import Group
from kvkeeper.v1.errors import InvalidArgument

_OLD_LAYER_TYPES = {"attention": FULL, "mamba": LINEAR}
# Each of these makes a known architecture keep something else.
_UNSUPPORTED = ("add_cross_attention", "use_bidirectional_attention", "per_layer_config")
_FOR_THE_WHOLE_MODEL = (*SECTIONS, "is_causal")
"""A multimodal config may have these outside its `text_config`."""
_ROPE_FOR_ANY_LENGTH = ("default", "linear", "llama3", "yarn", "deepseek_yarn", "mrope")
"""With other kinds, such as longrope, an engine's max_model_len can change every key."""


@dataclass
class Kind:
    """The layers that keep the same thing."""

    template: Group
    stages: list[list[str]]
    """Layer names, for each pipeline stage."""
    borrowers: dict[str, str] = field(default_factory=dict)


@dataclass
class Architecture:
    model_type: str
    dtype: str
    max_model_len: int
    kinds: list[Kind]
    rope_depends_on_length: bool = False


def read_architecture(values: Mapping[str, Any], options: Options) -> Architecture:
    model_type, family, settings = _identify(values)
    length = options.max_model_len or settings.count(
        "max_position_embeddings", "n_positions", "model_max_length"
    )
    if not family.keeps:
        return Architecture(model_type, "", length, [])
    shard = Shard(settings, options)
    rope = [settings.get("rope_parameters"), settings.get("rope_scaling")]
    return Architecture(
        model_type, shard.dtype, length, _kinds(family, shard), any(map(_depends_on_length, rope))
    )


def _depends_on_length(rope: object) -> bool:
    """`rope` is one set of RoPE parameters, or has a set for each type of layer."""
    if not isinstance(rope, Mapping):
        return False
    kind = rope.get("rope_type") or rope.get("type") or "default"
    return kind not in _ROPE_FOR_ANY_LENGTH or any(map(_depends_on_length, rope.values()))


def _identify(values: Mapping[str, Any]) -> tuple[str, Family, Settings]:
    settings = Settings(values, {})
    model_type = settings.typed(str, "model_type")
    if model_type is None:
        raise InvalidArgument("the model's config has no model_type; is it a config.json?")
    if model_type in TEXT_MODELS:
        model_type = settings.typed(str, "text_config.model_type") or TEXT_MODELS[model_type]
        dtype = settings.get("dtype", "torch_dtype", "text_config.dtype", "text_config.torch_dtype")
        outer = {
            name: values[name] for name in _FOR_THE_WHOLE_MODEL if values.get(name) is not None
        }
        values = {**(settings.typed(dict, "text_config") or {}), **outer, "dtype": dtype}
    if model_type not in FAMILIES:
        raise InvalidArgument(
            f"the planner does not know model_type {model_type[:80]!r}, so state its cache config "
            f"yourself. It knows {', '.join(sorted([*FAMILIES, *TEXT_MODELS]))}"
        )
    family = FAMILIES[model_type]
    # transformers writes an unknown dtype as null.
    values = {name: value for name, value in values.items() if name != "dtype" or value}
    settings = Settings(values, family.defaults)
    for name in _UNSUPPORTED if family.keeps else (*_UNSUPPORTED, "is_decoder"):
        if settings.get(name):
            raise InvalidArgument(f"the planner does not know {model_type} with {name}")
    if family.keeps and settings.typed(bool, "is_causal") is False:
        raise InvalidArgument(
            f"the planner does not know {model_type} with is_causal = false: "
            "its keys and values change with every later token"
        )
    return model_type, family, settings


def _layer_types(family: Family, settings: Settings) -> list[str]:
    listed = settings.typed(list, "layer_types", "layers_block_type")
    if listed is None:
        count = settings.count("num_hidden_layers", "n_layer")
        check_limit("num_hidden_layers", count, "MAX_LAYERS")
        listed = [family.schedule(settings, index) for index in range(count)]
    check_limit("the length of layer_types", len(listed), "MAX_LAYERS")
    stated = settings.optional("num_hidden_layers", "n_layer")
    if not listed or stated not in (0, len(listed)):
        raise InvalidArgument(
            f"the model's config has {len(listed)} layer_types, but num_hidden_layers = {stated}"
        )
    types = [_OLD_LAYER_TYPES.get(name, name) for name in map(str, listed)]
    for layer_type in types:
        if layer_type not in family.keeps:
            raise InvalidArgument(
                f"the planner does not know layers of type {brief(layer_type)} in this model; "
                f"it knows {', '.join(family.keeps)}"
            )
    return types


def _stage_of_layer(layers: int, stages: int) -> list[int]:
    """As in vLLM, spare layers go to the stages just before the last, which also has the head."""
    if stages > layers:
        raise InvalidArgument(f"pipeline_parallel is {stages}, but there are {layers} layers")
    each, spare = divmod(layers, stages)
    sizes = [each] * (stages - spare - 1) + [each + 1] * spare + [each]
    return [stage for stage, size in enumerate(sizes) for _ in range(size)]


def _kinds(family: Family, shard: Shard) -> list[Kind]:
    types = _layer_types(family, shard.settings)
    stages = shard.options.pipeline_parallel
    stage_of = _stage_of_layer(len(types), stages)
    first_borrower = len(types) - shard.settings.optional("num_kv_shared_layers")
    by_type = {
        layer_type: [
            Kind(keep(shard), [[] for _ in range(stages)]) for keep in family.keeps[layer_type]
        ]
        for layer_type in dict.fromkeys(types)
    }
    for index, layer_type in enumerate(types):
        for kind in by_type[layer_type]:
            name, owners = f"layers.{index}", kind.stages[stage_of[index]]
            if len(by_type[layer_type]) > 1:
                name += ".attn" if is_attention(kind.template) else ".mixer"
            if index < first_borrower:
                owners.append(name)
            elif owners:
                kind.borrowers[name] = owners[-1]
            else:
                raise InvalidArgument(
                    f"by num_kv_shared_layers, {name} reads an earlier {layer_type} layer, "
                    "but its pipeline stage has none"
                )
    for layer_type, kinds in by_type.items():
        if not all(all(kind.stages) for kind in kinds):
            raise InvalidArgument(
                f"pipeline_parallel = {stages} leaves a stage without a {layer_type} layer, "
                "and all stages need the same groups"
            )
    return [kind for kinds in by_type.values() for kind in kinds]
