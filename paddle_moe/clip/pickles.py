"""Opens a clip that was pickled when its workings lay in `paddle_moe.clipping`."""

from typing import Any

from paddle_moe.clip.options import Options
from paddle_moe.clip.static import StaticClip


class _Record:
    """Takes whatever the pickle has for an object of a class that is gone."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments


Engine = Roles = _Record


def upgraded(fields: dict[str, Any]) -> dict[str, Any]:
    if "_engine" not in fields:
        return fields
    roles, _, _, nonfinite = fields["_engine"].arguments
    label_func = vars(roles)["_label_func"]
    is_expert, moe_group, layout, norm_type = fields["_options"]
    labels = label_func and roles.labels
    options = Options(is_expert, moe_group, layout, norm_type, nonfinite, label_func, labels, None)
    kept = {name: value for name, value in fields.items() if name not in ("_engine", "_flagged")}
    state = {"skipped_steps": 0}
    return kept | {"_options": options, "_static": StaticClip(options), "_state": state}
