"""The benchmarks that need PyTorch or PaddleFormers run, and their figures of memory hold."""

from collections import Counter
from unittest import mock

import pytest

from support.printed_tables import printed_rows, rows_of
from support.slim_paddle import recording_kernels

with_pytorch = pytest.mark.transformers


@pytest.fixture
def kernels_benchmark(threads):
    """It has one thread, which does not spin while other tests want the core."""
    import torch

    import kernels

    count, main = torch.get_num_threads(), kernels.main
    with mock.patch.object(kernels, "main", lambda given: main([*given, "--threads", "1"])):
        yield kernels
    torch.set_num_threads(count)


@with_pytorch
@pytest.mark.slow
def test_every_gpu_case_runs_and_is_right(kernels_benchmark, capsys, tmp_path):
    kernels_benchmark.main(f"--device cpu --small --rounds 1 --chart {tmp_path}/chart.png".split())
    rows = rows_of(capsys.readouterr().out)
    contenders = Counter(row[3] for row in rows if len(row) == 6)
    assert contenders["ours"] == len(kernels_benchmark.GPU_CASES)
    assert set(kernels_benchmark.SKIPPABLE) < set(contenders)
    errors = [(row[0], float(row[3])) for row in rows if len(row) == 4]
    bounds = {"gradient norm": 1e-6, "Muon's update": 2e-2}
    assert {name for name, _ in errors} == set(bounds)
    assert all(error < bounds[name] for name, error in errors)
    assert (tmp_path / "chart.png").exists()


@with_pytorch
def test_no_other_contender_reaches_paddles_kernels(kernels_benchmark):
    kernels, calls = kernels_benchmark, []
    with recording_kernels() as reached:
        for case in kernels.GPU_CASES:
            makers = kernels.CALLS[case.call](case, kernels.shapes_of(case, small=True)).makers
            calls += [make() for name, make in makers.items() if name not in kernels.PADDLES]
        for call in calls * 2:
            call()
        kernels.report_errors(kernels.GPU_CASES, small=True)
    assert not reached


@with_pytorch
def test_paddles_contenders_can_be_left_out(kernels_benchmark, capsys):
    options = "--device cpu --small --rounds 1 --workloads tiny --skip unmarked"
    kernels_benchmark.main([*options.split(), "--without-paddle-kernels"])
    rows = [row for row in rows_of(capsys.readouterr().out) if len(row) == 6]
    assert [row[3] for row in rows] == ["ours", "floor", "pytorch"] * 2


@with_pytorch
def test_a_case_that_fails_fails_the_run_after_the_others(kernels_benchmark, capsys):
    failing = mock.patch.dict(kernels_benchmark.CALLS, clip=mock.Mock(side_effect=MemoryError))
    with failing, pytest.raises(SystemExit, match="failed: clip tiny float32"):
        kernels_benchmark.main(["--device", "cpu", "--small", "--workloads", "tiny", "--rounds=1"])
    assert {row[0] for row in rows_of(capsys.readouterr().out)} == {"step"}


@with_pytorch
def test_the_cells_of_a_gpu(kernels_benchmark):
    timing = kernels_benchmark.Timing([0.005], [0.001])
    spent = Counter(measure_chunks=0.001, update_chunks=0.00299, finish_rows=0.00001)
    cells = kernels_benchmark.device_cells(timing, spent, floor=0.003)
    assert cells == ["1 ms", "4 ms", "75%", "update_chunks 2.990, measure_chunks 1.000"]


@with_pytorch
@pytest.mark.parametrize(
    ("dtype", "options", "size"),
    [
        ("bfloat16", {}, 6),
        ("float32", {"optimizer": "SGD"}, 16),
        ("float32", {"optimizer": "AdamW"}, 32),
        ("bfloat16", {"optimizer": "AdamW"}, 32),
        ("bfloat16", {"optimizer": "AdamW", "main_grad": True}, 36),
        ("bfloat16", {"optimizer": "AdamW", "compact_state": True}, 20),
    ],
)
def test_the_bytes_that_the_floor_counts(dtype, options, size):
    from contenders import Setup

    assert Setup([(2, 5)], dtype, **options).traffic == 10 * size


@with_pytorch
def test_transformers_does_not_take_our_script_for_the_kernels_package(kernels_benchmark):
    from transformers.utils import is_kernels_available

    assert not is_kernels_available()


@with_pytorch
def test_the_exact_norm_and_adaptive_clipping():
    rows = printed_rows("benchmarks/exact_and_adaptive.py --small --rounds 1")
    assert {row[1] for row in rows} == {"gpt2", "moe-fine", "30 decades", "tiny"}
    assert all("exact" in row[-1] for row in rows) and "the package" in rows[0][-1]


@with_pytorch
def test_compact_state():
    rows = printed_rows("benchmarks/compact_state.py --small --rounds 1 --peers pytorch --steps 99")
    assert [row[0] for row in rows] == ["gpt2", "moe-fine", "error", *["clip", "step"] * 2]
    compact, full, pytorch = (float(rows[2][column].strip("%")) for column in (1, 2, 4))
    assert max(compact, full) < pytorch / 2


@with_pytorch
def test_muon_in_one_process():
    rows = printed_rows("benchmarks/muon.py --workloads few --stack 2 8 24 --counts 1 --rounds 1")
    assert [row[2] for row in rows[:2]] == ["15 matmuls", "PyTorch"] and "MiB" in rows[-1][1]


@with_pytorch
def test_muon_on_ranks():
    rows = printed_rows("tools/launch.py 2 benchmarks/muon.py --workloads few --rounds 1")
    found = [float(row[2]) for row in rows[1:]]
    assert found == pytest.approx([8 / 2, 4 / 2, 12 / 2, 6 / 2], rel=0.01)


@pytest.mark.paddleformers
def test_the_trainers_take_turns():
    options = "--widths 32 --layers 2 --tokens 8 --rounds 1"
    rows = printed_rows(f"benchmarks/paddleformers_trainer.py {options}")
    assert {row[2] for row in rows} == {"clip and step", "with clear_grad", "whole step"}
