import pytest

from tpu_trainer.experiment.plateau import Plateau


@pytest.mark.parametrize(
    ("losses", "factor", "stops"),
    [
        ([3, 2, 1], 1, False),
        ([1, 1], 1, False),
        ([1, 0.9995, 0.9991], 0.1, False),  # Gains below 0.001 do not count.
        ([1, 2, 0.5, 2], 1, False),
        ([1, 2, 2, 2, 2], 0.01, False),
        ([1, 2, 2, None, 2, 2], 0.01, True),
    ],
)
def test_two_evaluations_without_a_gain_cut_the_rate_and_five_stop(losses, factor, stops):
    standing = Plateau(True, 2, 5).judge({step: {"loss": x} for step, x in enumerate(losses)})
    assert (standing.rate_factor, standing.should_stop) == (pytest.approx(factor), stops)
