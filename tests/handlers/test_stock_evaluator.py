"""`UncertaintyHandler` and `Uncertaintyd` in an evaluator that uses only MONAI's own components."""

import numpy as np
import pytest
import torch
from monai import handlers, transforms
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedEvaluator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import sigmadice
from sigmadice.handlers import UncertaintyHandler
from sigmadice.transforms import Uncertaintyd

DISCRETE_STEPS = [transforms.Activationsd("pred", sigmoid=True), transforms.AsDiscreted("pred", threshold=0.5)]


@pytest.fixture
def network():
    network = nn.Sequential(nn.Dropout(0.2), nn.Conv2d(1, 1, 1))
    network[1].weight.data[:] = 4
    network[1].bias.data[:] = -2
    return network


@pytest.fixture
def cases():
    """Two boxes that the network segments in part, and three empty images that it predicts correctly."""
    labels = torch.zeros(5, 1, 12, 12)
    labels[:2, :, 2:8, 3:9] = 1
    return [{"image": label.roll(index, 1) + index / 100, "label": label} for index, label in enumerate(labels, 1)]


def run_evaluator(network, cases, steps, *val_handlers):
    evaluator = SupervisedEvaluator(
        "cpu",
        DataLoader(Dataset(cases), batch_size=2),
        network,
        postprocessing=steps,
        key_val_metric={"monai": handlers.MeanDice(output_transform=handlers.from_engine(["pred", "label"]))},
        val_handlers=val_handlers,
    )
    evaluator.run()
    return evaluator.state


def test_handler_reports_sigma_and_empty_labels_do_not_inflate_dice(network, cases, tmp_path):
    steps = transforms.Compose(DISCRETE_STEPS)
    handler = UncertaintyHandler(postprocessing=steps)
    tensorboard_handler = handlers.TensorBoardStatsHandler(log_dir=tmp_path, iteration_log=False)
    metrics = run_evaluator(network, cases, steps, handler, tensorboard_handler).metrics
    assert metrics["dice_mean"] == pytest.approx(metrics["monai"]) == pytest.approx((5 / 6 + 4 / 6) / 2)
    assert metrics["sigma_data"] == pytest.approx(np.std([5 / 6, 4 / 6], ddof=1))
    rows = sigmadice.estimate(
        network,
        torch.stack([case["image"] for case in cases[:2]]),
        labels=torch.stack([case["label"] for case in cases[:2]]),
    ).rows
    assert metrics["sigma_case"] == pytest.approx(np.mean([row["sigma_dice"] for row in rows]))
    assert len(handler.results) == 5
    tensorboard_handler.close()
    assert EventAccumulator(str(tmp_path)).Reload().Scalars("sigma_case")[0].value == pytest.approx(
        metrics["sigma_case"]
    )


def test_transform_adds_maps_and_sigma_to_each_output(network, cases):
    (output,) = run_evaluator(
        network, cases[:1], transforms.Compose([Uncertaintyd("image", network), *DISCRETE_STEPS])
    ).output
    expected = sigmadice.estimate(network, cases[0]["image"][None], labels=cases[0]["label"][None])
    torch.testing.assert_close(torch.as_tensor(output["variance"]), expected.variance[0])
    assert output["sigma_dice"].item() == pytest.approx(expected.rows[0]["sigma_dice"])
    assert output["sigma_dice"] > 0
