"""Finds the last layers of a model among the names of its weights."""

import re
from collections.abc import Sequence

# The first form that a name has tells its layer. T5's "block.0.layer.1" is a part of a block, and
# ResNet's "stages.3.layers.1" one of several in a stage.
_LAYER_FORMS = [re.compile(rf"(.*?\b{word}\.\d+)(\.|$)") for word in ("blocks?", "layers?", r"\w+")]


def in_last_layers(names: Sequence[str], count: int) -> list[str]:
    """Of names in the order of the graph, those of the last layers and of what follows them.

    Where no name has a layer's number in it, each weight is a layer.
    """
    layer_of = {name: layer for name in names if (layer := _layer_of(name))}
    layer_of = layer_of or {name: name for name in names}
    # By their last weights, since the graph may list the start of a decoder before the encoder.
    latest_first = list(dict.fromkeys(layer_of[n] for n in reversed(names) if n in layer_of))
    if count >= len(latest_first):
        return list(names)
    chosen = set(latest_first[:count])
    end_of_frozen = max(i for i, n in enumerate(names) if layer_of.get(n) == latest_first[count])
    return [
        name
        for index, name in enumerate(names)
        if (layer_of[name] in chosen if name in layer_of else index > end_of_frozen)
    ]


def _layer_of(name: str) -> str | None:
    return next((found[1] for form in _LAYER_FORMS if (found := form.match(name))), None)
