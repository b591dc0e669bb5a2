"""Documents of uneven lengths, and the same packed into micro-batches."""

import numpy as np
import paddle

ROWS = 4  # of a global micro-batch


def micro_batch(seed, length):
    """For each row, its documents as (ids, labels). Some rows count hardly any labels."""
    random, rows = np.random.default_rng(seed), []
    for _ in range(ROWS):
        used = length - random.integers(3)
        cuts = np.unique(random.integers(1, used, random.integers(3)))
        ids = random.integers(31, size=used)
        labels = np.where(random.random(used) < random.choice([0.1, 0.9]), -100, ids)
        rows.append(list(zip(np.split(ids, cuts), np.split(labels, cuts), strict=True)))
    return rows


def step_of(step):
    """Its micro-batches differ in length, and their number from step to step."""
    return [
        micro_batch([step, n], 6 + (3 * step + 2 * n) % 7) for n in range([3, 5, 1, 2][step % 4])
    ]


def packed(rows, by="mask"):
    """A batch that is padded on the right. With `by="positions"`, its mask has only 0 and 1."""
    width = max(sum(len(ids) for ids, _ in row) for row in rows)
    fields = np.zeros((4, len(rows), width), "int64")
    fields[1] = -100
    for index, row in enumerate(rows):
        parts = [[i, labels, 0 * i + n + 1, np.arange(len(i))] for n, (i, labels) in enumerate(row)]
        own = np.concatenate(parts, 1)
        fields[:, index, : own.shape[1]] = own
    batch = dict(
        zip(("input_ids", "labels", "attention_mask", "position_ids"), fields, strict=True)
    )
    if by == "mask":
        del batch["position_ids"]
    else:
        batch["attention_mask"] = batch["attention_mask"].clip(max=1)
    return {name: paddle.to_tensor(each) for name, each in batch.items()}


def own_batches(step, layout):
    count = ROWS // layout.dp
    own = slice(layout.dp_rank * count, (layout.dp_rank + 1) * count)
    return [packed(rows[own], ["mask", "positions"][n % 2]) for n, rows in enumerate(step)]
