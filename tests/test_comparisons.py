"""The scripts that train the example several ways, and draw the manual's plots."""

import numpy as np
import pytest

import compare_limits
import compare_optimizers
import compare_states
import paddle_moe as pm
import plot_layouts


@pytest.mark.slow
def test_the_comparison_of_limits(tmp_path, capsys):
    compare_limits.main(f"--seeds 1 --steps 84 --bursts 70 --chart {tmp_path}/chart.png".split())
    rows = {row.split(" | ")[0]: row.split(" | ") for row in capsys.readouterr().out.splitlines()}
    skipped = [float(rows[name][-1].strip(" |")) for name in ("| fixed limit", "| SkipSpikes")]
    # A skipped norm widens the threshold, so the end of a burst may get through.
    assert skipped[0] == 0 and 1 <= skipped[1] <= compare_limits.BURST
    assert (tmp_path / "chart.png").exists()


def test_the_comparison_of_states(tmp_path, capsys):
    options = f"--seeds 1 --steps 10 --batch 2 --length 8 --chart {tmp_path}/chart.png"
    threads = pm.get_num_threads()
    compare_states.main(options.split())
    pm.set_num_threads(threads)
    rows = [row.split(" | ") for row in capsys.readouterr().out.splitlines()[2:]]
    assert [row[1] for row in rows] == [*compare_states.STATES] * 2
    losses = [float(row[2].split()[0]) for row in rows]
    assert max(losses) - min(losses) < 0.05 and (tmp_path / "chart.png").exists()


def test_the_comparison_of_optimizers(tmp_path, capsys):
    options = (
        f"--seeds 1 --steps 10 --batch 2 --length 8 --chart {tmp_path}/chart.png --rates 1e-9 0.01"
    )
    compare_optimizers.main(options.split())
    rows = [row.strip("| ").split(" | ") for row in capsys.readouterr().out.splitlines()[2:]]
    (_, unmoved, adamw), (name, same, muon) = rows
    assert name == "muon" and unmoved == same > max(adamw, muon) and adamw != muon
    assert (tmp_path / "chart.png").exists()


@pytest.mark.slow
@pytest.mark.ranks(4)
def test_muons_layouts_lie_on_one_line():
    curves = [line.get_ydata() for line in plot_layouts.muon(3).axes[0].lines]
    assert len(curves) == 5 and np.ptp(curves, axis=0).max() < 1e-4 < np.ptp(curves[0])
