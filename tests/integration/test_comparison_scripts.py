"""The scripts that train the example several ways, and draw the manual's plots."""

import numpy as np
import pytest

import convergence
import layouts
from support.printed_tables import rows_of


@pytest.fixture
def compare(tmp_path, capsys):
    def run(arguments):
        convergence.main(f"{arguments} --seeds 1 --chart {tmp_path}/chart.png".split())
        assert (tmp_path / "chart.png").exists()
        return rows_of(capsys.readouterr().out)

    return run


@pytest.mark.slow
def test_the_comparison_of_clip_rules(compare):
    skipped = {row[0]: float(row[-1]) for row in compare("spikes --steps 84 --bursts 70")}
    # A skipped norm widens the threshold, so the end of a burst may get through.
    assert skipped["fixed limit"] == 0 and 1 <= skipped["SkipSpikes"] <= convergence.BURST


def test_the_comparison_of_states(compare):
    rows = compare("states --steps 10 --batch 2 --length 8")
    assert [row[1] for row in rows] == [*convergence.STATES] * 2
    losses = [float(row[2].split()[0]) for row in rows]
    assert max(losses) - min(losses) < 0.05


def test_the_comparison_of_optimizers(compare):
    rows = compare("optimizers --steps 10 --batch 2 --length 8 --rates 1e-9 0.01")
    (_, unmoved, adamw), (name, same, muon) = rows
    assert name == "muon" and unmoved == same > max(adamw, muon) and adamw != muon


@pytest.mark.slow
@pytest.mark.ranks(4)
def test_muons_layouts_lie_on_one_line():
    curves = [line.get_ydata() for line in layouts.muon(3).axes[0].lines]
    assert len(curves) == 5 and np.ptp(curves, axis=0).max() < 1e-4 < np.ptp(curves[0])
