import matplotlib
import numpy as np
import pytest

from examples import workflow


@pytest.mark.exhaustive
def test_the_example_finds_the_model_and_curve_that_made_its_data(tmp_path):
    matplotlib.use("agg")
    fit = workflow.main(tmp_path)
    assert "shape" in fit.posterior
    assert len(list(tmp_path.glob("*.png"))) == 5
    temperature = fit.predictions_constant_data["temperature"]
    error = np.log(fit.predictions["hires"].mean(("chain", "draw")))
    error -= 4 - ((temperature - 20) / 15) ** 2
    # Within the data's range the curve's posterior standard deviation is at most 0.06.
    assert np.abs(error[(temperature >= 5) & (temperature <= 30)]).max() < 0.2
