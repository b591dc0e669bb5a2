"""The map between the tensors of transformers' files and the decoder's.

In the files, a matrix is `[out, in]`, gate and up are apart, and every expert has its own. Files
that stack the experts have gate above up.
"""

import dataclasses
import re
from collections.abc import Collection, Iterator
from functools import partial

from paddle import Tensor

from paddle_moe.layout.shard import Box
from paddle_moe.models.decoder.families import AS_IN_MEMORY, Family
from paddle_moe.models.files.stored import HEAD, Naming, Stored, part_held, swapped

EMBEDDING = "model.embed_tokens.weight"


def naming_of(family: Family, keys: Collection[str]) -> Naming:
    if any(key.endswith(AS_IN_MEMORY["stack_names"]) for key in keys):
        family = dataclasses.replace(family, **AS_IN_MEMORY)
    stored_as = partial(_stored_as, family=family)
    return Naming(
        family.architecture, stored_as, "embed_tokens.weight", EMBEDDING, family.ignored_tensors
    )


def _stored_as(name: str, tensor: Tensor, family: Family) -> Iterator[Stored]:
    shard = part_held(tensor)
    whole = tuple(slice(0, size) for size in shard.whole_shape)

    def stored(key: str, box: Box = whole) -> Stored:
        shape = tuple(axis.stop - axis.start for axis in box[-2:])
        is_transposed = len(shape) == 2 and key not in (EMBEDDING, HEAD)
        return Stored(key, shape[::-1] if is_transposed else shape, tensor, box, is_transposed)

    def halves(gate: str, up: str, box: Box) -> Iterator[Stored]:
        width = box[-1].stop // 2
        yield stored(gate, (*box[:-1], slice(0, width)))
        yield stored(up, (*box[:-1], slice(width, 2 * width)))

    key = name if name.startswith("lm_head.") else f"model.{name}"
    layer, _, inside = key.partition(".mlp.")
    moe = f"{layer}.{family.moe_name}"
    if inside == "router.weight":
        yield stored(f"{moe}.{family.router_name}.weight")
    elif inside == "correction.bias":
        bias = stored(f"{moe}.{family.statics_name}.e_score_correction_bias")
        yield bias._replace(shape=(1, *bias.shape))
    elif family.stack_names and inside in ("experts.w1", "experts.w2"):
        key = f"{moe}.{family.stack_names[inside.endswith('2')]}"
        yield Stored(key, swapped(shard.whole_shape), tensor, whole, True)
    elif re.fullmatch(r"experts\.w[12]", inside):
        for expert in (index for span in shard.ranges[0] for index in range(*span)):
            gate, up, down = (f"{moe}.experts.{expert}.{n}.weight" for n in family.expert_names)
            box = (slice(expert, expert + 1), *whole[1:])
            yield from halves(gate, up, box) if inside.endswith("1") else [stored(down, box)]
    elif "up_proj." in inside:
        yield from halves(key.replace("up_proj", "gate_proj"), key, whole)
    else:
        yield stored(key)
