"""Reads from a config which layers have sliding-window attention, as transformers does."""

from typing import Any

from paddle_moe import _checks

FIELDS = ("sliding_window", "use_sliding_window", "max_window_layers", "layer_types")
_FULL, _SLIDING = "full_attention", "sliding_attention"


def read(
    fields: dict[str, Any], defaults: dict[str, Any], layers: int, context: int
) -> list[int | None]:
    """Each layer's window, or None. `defaults` has those of the fields that the family reads."""
    own = {name: fields.get(name, usual) for name, usual in defaults.items()}
    for kind in _checks.sequence("layer_types", fields.get("layer_types") or (), of="layer types"):
        _checks.choice("An entry of layer_types", kind, (_FULL, _SLIDING))
    if own:
        return _windows(own, layers)
    # For such a family, transformers would train without the window and generate with it.
    if short := [each for each in _windows(fields, layers) if each and each < context]:
        raise ValueError(
            f"sliding_window is {short[0]}, but this model_type has no sliding window. Make it "
            "null, or correct model_type."
        )
    return [None] * layers


def _windows(fields: dict[str, Any], layers: int) -> list[int | None]:
    is_on, window = fields.get("use_sliding_window", True), fields.get("sliding_window")
    _checks.instance("use_sliding_window", is_on, bool | None, "true or false")
    window = _checks.integer("sliding_window", window) if is_on and window is not None else None
    kinds = fields.get("layer_types") or ()
    if _SLIDING in kinds:
        if window is None or len(kinds) != layers:
            raise ValueError(
                f"layer_types has '{_SLIDING}'. That needs an entry for each of the {layers} "
                "layers, and a sliding_window that use_sliding_window does not turn off."
            )
        return [window if each == _SLIDING else None for each in kinds]
    if kinds or window is None:
        return [None] * layers
    first = _checks.integer("max_window_layers", fields.get("max_window_layers", 0), least=0)
    return [window if index >= first else None for index in range(layers)]
