"""Which layer is of which type, for configs that do not list `layer_types`."""

from collections.abc import Callable

from kvkeeper.client.planner.settings import Settings
from kvkeeper.v1.errors import InvalidArgument

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
CONV, HYBRID = "conv", "hybrid"

Schedule = Callable[[Settings, int], str]
"""The type of the layer at an index."""


def always(layer_type: str) -> Schedule:
    return lambda settings, index: layer_type


def full_every(period: int, otherwise: str, field: str = "") -> Schedule:
    """The last layer of each period is full attention. `field` can override the period."""

    def schedule(settings: Settings, index: int) -> str:
        return otherwise if (index + 1) % (settings.optional(field) or period) else FULL

    return schedule


def full_at(field: str, otherwise: str, first: int = 0) -> Schedule:
    """`field` lists the full attention layers, counting from `first`."""

    def schedule(settings: Settings, index: int) -> str:
        if settings.get(field) is None:
            raise InvalidArgument(f"the model's config has neither layer_types nor {field}")
        return FULL if index + first in settings.indices(field) else otherwise

    return schedule


def one_window(settings: Settings, index: int) -> str:
    return SLIDING if settings.optional("sliding_window") else FULL


def qwen_moe(settings: Settings, index: int) -> str:
    return one_window(settings, index) if settings.flag("use_sliding_window") else FULL


def qwen(settings: Settings, index: int) -> str:
    return qwen_moe(settings, index) if index >= settings.optional("max_window_layers") else FULL


def jamba(settings: Settings, index: int) -> str:
    phase = index % settings.count("attn_layer_period")
    return FULL if phase == settings.optional("attn_layer_offset") else LINEAR


def nemotron_h(settings: Settings, index: int) -> str:
    pattern = settings.typed(str, "hybrid_override_pattern") or ""
    if len(pattern) != settings.count("num_hidden_layers"):
        raise InvalidArgument(
            "the model's config needs a hybrid_override_pattern with one letter per layer"
        )
    letter: str = pattern[index]
    return {"M": LINEAR, "*": FULL, "-": "mlp", "E": "moe"}.get(letter, letter)


def listed_only(settings: Settings, index: int) -> str:
    raise InvalidArgument("the model's config has no layer_types")
