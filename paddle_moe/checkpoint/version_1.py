"""What a checkpoint of version 1 lacks or calls otherwise, as far as that depends on the job."""

from typing import Any

import paddle

from paddle_moe._paddle.declarations import undeclared_state
from paddle_moe.checkpoint import keepers, manifest, values
from paddle_moe.checkpoint.job import Job

_WRAPPER = "_layers."  # what DataParallel and fleet's wrappers call the model


def fit_to(job: Job, content: manifest.Manifest, names: set[str]) -> None:
    """Changes `content`. `names` are those of the weights on all stages."""
    _drop_wrappers(content, names)
    _relabel_wrapper_state(job, content)
    for keeper in job.keepers:
        if keeper.label == "model":
            _move_made_tensors(keeper, content)
    if "scheduler" in job.schedulers and "scheduler" in content["state"]:
        _complete_scheduler(job, content)


def _drop_wrappers(content: manifest.Manifest, names: set[str]) -> None:
    def bare(name: str) -> str:
        return name if is_part_of_names else f"{name}.".removeprefix(_WRAPPER)[:-1]

    is_part_of_names = any(name.startswith(_WRAPPER) for name in names)
    parts = {key: key.partition("/") for key in content["tensors"]}
    content["tensors"] = {f"{a}/{bare(b)}": content["tensors"][k] for k, (a, _, b) in parts.items()}
    content["settings"] = {bare(path): each for path, each in content["settings"].items()}


def _relabel_wrapper_state(job: Job, content: manifest.Manifest) -> None:
    """Relabels the accumulators of a wrapper such as LookAhead, which were all that was saved."""
    saved = content["optimizers"].get("optimizer")
    if len(job.steppers) < 2 or saved != job.steppers[-1].describe():
        return
    label = job.steppers[-1].label
    content["optimizers"] = {label: saved}
    content["tensors"] = {
        label + key.removeprefix("optimizer") if key.startswith("optimizer/") else key: entry
        for key, entry in content["tensors"].items()
    }


def _move_made_tensors(keeper: keepers.Keeper, content: manifest.Manifest) -> None:
    """Moves tensors that a model makes for its `state_dict` out from among the weights."""
    made = [name for name in keeper.get() if f"model/{name}" in content["tensors"]]
    for name in made:
        content["tensors"][f"state/{name}"] = content["tensors"].pop(f"model/{name}")
    if made:
        value = {name: {"$": "tensor", "key": f"state/{name}"} for name in made}
        content["state"]["model"] = [{"ranks": [0], "value": value}]


def _complete_scheduler(job: Job, content: manifest.Manifest) -> None:
    """Works out the attributes that Paddle leaves out of `state_dict`."""
    scheduler, path = job.schedulers["scheduler"], "scheduler"
    state = values.plain(content["state"]["scheduler"][0]["value"])
    if type(scheduler).__name__ != content["schedulers"]["scheduler"]:
        return
    while isinstance(state, dict):
        for name in {"last_epoch", "last_lr"} & scheduler.state_dict().keys():
            if type(state.get(name)) not in (int, float):
                raise manifest.damaged(job.folder / manifest.NAME, f"its {path} has no {name}")
        attributes: dict[str, Any] = {name: state.get(name) for name in undeclared_state(scheduler)}
        if "T_cur" in attributes:
            attributes = _position_in_cycle(scheduler, state["last_epoch"])
        if attributes:
            content["state"][f"{path} attributes"] = [{"ranks": [0], "value": attributes}]
        if not isinstance(scheduler, paddle.optimizer.lr.LinearWarmup):
            return
        scheduler, path = scheduler.learning_rate, f"{path}.learning_rate"
        is_nested = isinstance(scheduler, paddle.optimizer.lr.LRScheduler)
        state = state.get("LinearWarmup_LR") if is_nested else None


def _position_in_cycle(scheduler: Any, epoch: int) -> dict[str, Any]:
    length = scheduler.T_0
    while scheduler.T_mult > 1 and epoch >= length:
        epoch, length = epoch - length, length * scheduler.T_mult
    return {"T_cur": epoch % length, "T_i": length}
