"""The private methods of nnU-Net that the plugin overrides. A failure here means that the version range must change."""

import inspect
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("nnunetv2")

from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from sigmadice.nnunet.model import load_model
from sigmadice.nnunet.predictor import FoldPredictor
from sigmadice.nnunet.trainers.sde import nnUNetTrainerSDE
from sigmadice.nnunet.windows import list_window_slicers


@pytest.mark.parametrize(
    ("subclass", "base_class", "method_name"),
    [
        (FoldPredictor, nnUNetPredictor, "_internal_predict_sliding_window_return_logits"),
        (FoldPredictor, nnUNetPredictor, "_internal_maybe_mirror_and_predict"),
        (nnUNetTrainerSDE, nnUNetTrainer, "_do_i_compile"),
        (nnUNetTrainerSDE, nnUNetTrainer, "_build_loss"),
    ],
)
def test_overridden_method_has_the_same_parameters_and_is_called(subclass, base_class, method_name):
    expected = list(inspect.signature(vars(base_class)[method_name]).parameters)
    assert list(inspect.signature(vars(subclass)[method_name]).parameters) == expected
    assert f"self.{method_name}(" in inspect.getsource(base_class)


@pytest.mark.parametrize("patch_size", [(8, 16, 12), (16, 12)])
@pytest.mark.parametrize("step_size", [0.5, 1])
def test_window_slicers_equal_nnunets(patch_size, step_size):
    predictor = nnUNetPredictor(step_size, device=torch.device("cpu"))
    predictor.configuration_manager = SimpleNamespace(patch_size=patch_size)
    image_shape = (11, 16, 37)
    expected = predictor._internal_get_sliding_window_slicers(image_shape)
    assert list_window_slicers(image_shape, patch_size, step_size) == expected


def test_fold_callback_gets_the_logits_that_nnunet_averages(write_model):
    predictor = load_model(write_model(), [], "checkpoint_final.pth", "cpu").predictor
    image = 100 * torch.rand(1, 10, 20, 30, generator=torch.Generator().manual_seed(0))
    expected = predictor.predict_logits_from_preprocessed_data(image)
    fold_logits = []
    predictor.on_fold = fold_logits.append
    assert torch.equal(predictor.predict_logits_from_preprocessed_data(image), expected)
    assert [logits.shape for logits in fold_logits] == [(8, 3, 10, 20, 30)] * 2
    # nnU-Net blends in half precision, where the Gaussian's weights in a window's corners underflow.
    centre = (slice(None), slice(2, -2), slice(5, -5), slice(5, -5))
    torch.testing.assert_close(torch.cat(fold_logits).mean(0)[centre], expected.float()[centre], rtol=0.01, atol=0.01)
