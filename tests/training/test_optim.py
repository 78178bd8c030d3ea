import pytest

from stoker_project.optim import rate_factor


@pytest.mark.parametrize("decay", ["linear", "cosine"])
@pytest.mark.parametrize("total", [1, 2, 10, 1000])
def test_the_rate_warms_up_peaks_and_falls_with_no_step_wasted(decay, total):
    rates = [rate_factor(step, total, 0.2, decay) for step in range(total + 1)]
    peak = rates.index(1)
    assert peak == max(0, round(total * 0.2) - 1)
    assert rates[:peak] == sorted(rates[:peak])
    assert rates[peak:] == sorted(rates[peak:], reverse=True)
    assert min(rates[:-1]) > rates[-1] == 0
