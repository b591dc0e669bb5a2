"""The parameter shapes that tests and benchmarks share."""

Shapes = list[tuple[int, ...]]


def _gpt2(layers: int, hidden: int) -> Shapes:
    norm: Shapes = [(hidden,), (hidden,)]
    linears = [(hidden, 3 * hidden), (hidden, hidden), (hidden, 4 * hidden), (4 * hidden, hidden)]
    block = norm * 2 + [shape for weight in linears for shape in (weight, weight[1:])]
    return [(50257, hidden), (1024, hidden), *block * layers, *norm]


def _one_of_eight_expert_ranks() -> Shapes:
    """Of Qwen3-30B-A3B."""
    attention = [(2048, 4096), (2048, 512), (2048, 512), (4096, 2048), (128,), (128,)]
    experts = [(2048, 768), (2048, 768), (768, 2048)] * 16
    block = [*attention, (2048,), (2048,), (2048, 128), *experts]
    return [(151936, 2048), *block * 48, (2048,), (2048, 151936)]


def _stacked_experts() -> Shapes:
    """Twelve blocks of that rank, with fused attention and stacked experts, as in `CausalLM`."""
    attention = [(2048, 5120), (4096, 2048), (128,), (128,)]
    return [*attention, (2048,), (2048,), (2048, 128), (16, 2048, 1536), (16, 768, 2048)] * 12


def _matrices(gpt2: Shapes) -> Shapes:
    return [shape for shape in gpt2[2:] if len(shape) == 2]


def shrunk(shapes: Shapes) -> Shapes:
    """Returns a few small tensors of the same ranks, to try a benchmark in a moment."""
    return [tuple(min(size, 24) for size in shape) for shape in shapes[:12]]


WORKLOADS: dict[str, Shapes] = {
    "gpt2": _gpt2(12, 768),
    "gpt2-xl": _gpt2(48, 1600),
    "moe-ep8": _one_of_eight_expert_ranks(),
    "moe-fine": [(256, 256)] * 3000,
    "tiny": [(256,)] * 10_000,
    "stacked": _stacked_experts(),
    "unaligned": [(1000 + extra, 1001) for extra in range(600)],
}
# PyTorch's Muon takes only matrices, so these have no embeddings and no vectors.
MATRICES: dict[str, Shapes] = {
    "gpt2": _matrices(WORKLOADS["gpt2"]),
    "gpt2-xl": _matrices(WORKLOADS["gpt2-xl"]),
    "moe-fine": WORKLOADS["moe-fine"],
    "experts": [(768, 2048)] * 384,
    "dense-8b": [(4096, 4096), (4096, 1024), (4096, 14336), (14336, 4096)] * 4,
    # No tiling was timed on these. The last one's sides do not divide by 8, so it takes no kernel.
    "untuned": [(1000, 2760), (2880, 2880), (5120, 1416), (136, 7168), (1001, 3003)] * 8,
    "few": [(96, 256)] * 8,
}
