"""The plot of a training's learning curves."""

from pathlib import Path

import pandas as pd

from sigmadice.io.files import write_atomically
from sigmadice.report.figures import create_figure

# The moving average of the loss spans the step count divided by this.
_SMOOTHING_WINDOW_DIVISOR = 20


def draw_curves(curves: pd.DataFrame, path: Path) -> None:
    """Plot the training loss with its moving average, and the validation Dice.

    Args:
        curves: One row per step, with `step`, `loss` and `validation_dice`, which is NaN between validations.
        path: The image file to write.
    """
    figure = create_figure(8, 3)
    loss_axes, dice_axes = figure.subplots(1, 2)
    window_size = max(len(curves) // _SMOOTHING_WINDOW_DIVISOR, 1)
    loss_axes.plot(curves["step"], curves["loss"], color="0.8", linewidth=0.5)
    loss_axes.plot(curves["step"], curves["loss"].rolling(window_size, center=True).mean())
    loss_axes.set(xlabel="step", ylabel="training loss")
    dice_axes.plot("step", "validation_dice", "o-", data=curves.dropna())
    dice_axes.set(xlabel="step", ylabel="Dice on validation patches", ylim=(0, 1))
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=120)
