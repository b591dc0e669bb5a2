"""The benchmarks' harness, and at tiny sizes the benchmarks that need no PyTorch."""

from functools import partial

import numpy as np
import paddle.distributed as dist
import pytest

import checkpoint
import checkpoint_metadata
import harness
import listed_experts
import model_loading
import moe_layer
import scaling
import speed_charts
from harness import Prepared, Timing
from support.printed_tables import ROOT, printed_rows, rows_of


def test_contenders_take_turns_and_the_warm_up_is_dropped():
    calls = []

    def prepare():
        calls.append("prepare")
        return partial(calls.append, "second")

    contenders = {"first": partial(calls.append, "first"), "second": Prepared(prepare)}
    timings = harness.time_in_turns(contenders, rounds=3, warm_up=1)
    assert calls == ["first", "prepare", "second"] * 4
    assert [len(each.rounds) for each in timings.values()] == [3, 3]
    counted = harness.take_turns({"count": iter(range(5)).__next__}, rounds=3, warm_up=2)
    assert counted == {"count": [2, 3, 4]}


def test_a_ratio_is_the_median_of_each_rounds():
    ours, theirs = Timing([0.001, 0.002, 0.010]), Timing([0.003, 0.008, 0.005])
    assert ours.speed_over(theirs) == pytest.approx(3)  # the medians' ratio is 2.5
    assert theirs.beside(ours) == "5 ms (3.00x)"


@pytest.mark.ranks(2)
def test_a_result_on_ranks_is_the_worst_ranks():
    dist.init_parallel_env()
    rank = dist.get_rank()
    assert harness.worst_rank([rank, 5 - rank]) == [1, 5] and harness.worst_rank(rank) == 1
    assert harness.peak_memory(lambda: np.ones(rank * 10**7).sum()).over_start > 7e7


def test_the_peak_tells_temporary_memory_from_what_stays():
    peak = harness.peak_memory(lambda: np.ones(10**7) + np.ones(2 * 10**7)[::2])
    assert peak.result[0] == 2
    assert peak.over_start - peak.temporary == pytest.approx(8e7, rel=0.1)
    assert peak.temporary > 1.5e8


@pytest.mark.parametrize(
    ("signature", "label"),
    [
        ("void paddle_moe::cuda::measure_chunks<2>(paddle_moe::cuda::Table)", "measure_chunks"),
        ("paddle_moe::cuda::total_ranges(double const*)", "total_ranges"),
        ("void paddle_moe::cuda::update_chunks<paddle_moe::Move>(int)", "update_chunks<Move>"),
        ("nvjet_tst_256x128_64x4_1x2_h_bz_coopA_NNT", "matmul"),
        ("void at::native::(anonymous namespace)::apply_kernel<at::Add>(int)", "apply_kernel"),
        ("Memcpy DtoD (Device -> Device)", "Memcpy DtoD"),
    ],
)
def test_the_labels_of_kernels(signature, label):
    assert harness.kernel_label(signature) == label


def test_rounds_must_be_positive(capsys):
    with pytest.raises(SystemExit):
        moe_layer.main(["--rounds", "0"])
    assert "0 is not positive" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("benchmark", "arguments", "first_cells"),
    [
        (checkpoint_metadata, "--ranks 16 --layers 1 --rounds 1", ["16"]),
        (model_loading, "--layers 1 --hidden 64", ["tp 1, ep 1"]),
        (
            moe_layer,
            "--tokens 4 --rounds 1 --no-memory --bias --transformers",
            ["MoELayer", "dense gated MLP"],
        ),
        (
            checkpoint,
            "--layers 1 --hidden 12 --rounds 1",
            [
                "save",
                "load, into a new optimizer",
                "load, over existing state",
                "save with wait=False",
            ],
        ),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_benchmark_in_one_process(capsys, benchmark, arguments, first_cells):
    benchmark.main(arguments.split())
    assert [row[0] for row in rows_of(capsys.readouterr().out)] == first_cells


@pytest.mark.slow
def test_the_benchmark_of_experts_in_a_list(capsys):
    listed_experts.main(["--layers", "1", "--experts", "10", "--rounds", "1"])
    printed = capsys.readouterr().out
    assert len(rows_of(printed)) == 7 and "| 1 x 1 experts | 1 x 10 experts |" in printed


def test_scaling_and_the_soak(capsys, threads):
    scaling.main(["--tensors", "20x8", "--steps", "10", "--rounds", "1"])
    printed = capsys.readouterr().out
    assert [row[0] for row in rows_of(printed)] == ["20 x 8"] and "to step 10," in printed


@pytest.mark.slow
def test_the_benchmark_of_forward_backward():
    rows = printed_rows("tools/launch.py 2 benchmarks/forward_backward.py --hidden 128 --rounds 1")
    assert [row[0].endswith("by hand") for row in rows] == [False] * 6 + [True] * 2


@pytest.mark.slow
def test_the_benchmark_of_gradient_reduction():
    rows = printed_rows("tools/launch.py 2 benchmarks/reduce.py --small --rounds 1")
    assert [row[0] for row in rows] == ["float32"] * 2 + ["bfloat16"] * 2 + ["gpt2", "tiny"] * 3


@pytest.mark.slow
def test_two_checkouts_take_turns():
    options = "--workloads tiny --rounds 1 --calls clip sync_gradients"
    rows = printed_rows(f"benchmarks/checkouts.py . {options}")
    assert [row[0] for row in rows] == ["clip", "clip", "sync_gradients"]


def test_the_published_gpu_figures_agree_with_each_other(tmp_path):
    columns = ("Ours, ms", "PyTorch, ms", "Our speed over theirs")
    rows = {tuple(row[each] for each in columns) for row in speed_charts.published_rows().values()}
    for ours, theirs, ratio in rows:
        assert float(theirs) / float(ours) == pytest.approx(float(ratio), rel=0.04)
    readme = " ".join((ROOT / "README.md").read_text().split())
    published = speed_charts.published_rows()
    bars = [key for panel in list(speed_charts.PANELS.values())[:2] for key in panel.values()]

    def span(column, workloads):
        found = [published[key][column].rstrip("%") for key in bars if key[1] in workloads]
        return [pick(map(float, found)) for pick in (min, max)]

    large, small = (span(columns[2], [each]) for each in ("gpt2-xl", "moe-fine"))
    shares = span("Share of copy bandwidth", ["gpt2-xl"])
    assert "{:.0f} to {:.0f}% of".format(*shares) in readme
    assert "**{} to {} times**".format(*large) in readme
    assert "**{:.0f} to {:.0f} times**".format(*small) in readme
    speed_charts.draw_h100(tmp_path / "chart.png")
    assert (tmp_path / "chart.png").exists()
