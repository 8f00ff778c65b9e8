"""Unusual network outputs give the correct mask, or an error that names the cause."""

from collections import namedtuple
from dataclasses import make_dataclass
from types import SimpleNamespace

import pytest
import torch
from monai.inferers import SlidingWindowInferer
from monai.networks import nets
from torch import nn
from torch.nn import functional

import sigmadice
from sigmadice.errors import InputError

RECTANGLE_AREA = 54
IMAGES = torch.zeros(1, 1, 32, 32)
IMAGES[..., 4:10, 5:14] = 1
FeaturesAndScores = namedtuple("FeaturesAndScores", ["features", "scores"])
LogitsAndLoss = make_dataclass("LogitsAndLoss", ["logits", "loss"])


class ThresholdNetwork(nn.Module):
    """Computes the logit 10 (x - 0.5) with dropout, and returns `convert_logits` of it."""

    def __init__(self, convert_logits):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(1, 64, 1), nn.Dropout(0.1), nn.Conv2d(64, 1, 1, bias=False))
        nn.init.constant_(self.layers[0].weight, 1)
        nn.init.constant_(self.layers[0].bias, -0.5)
        nn.init.constant_(self.layers[2].weight, 10 / 64)
        self.convert_logits = convert_logits

    def forward(self, images):
        return self.convert_logits(self.layers(images))


def add_background(logits):
    return torch.cat([-logits, logits], 1) / 2


def interpolate_bicubically(values):
    return functional.interpolate(functional.interpolate(values, 48, mode="bicubic"), 32, mode="bicubic")


def estimate_volumes(convert_logits, **settings):
    result = sigmadice.estimate(ThresholdNetwork(convert_logits).eval(), IMAGES, passes=4, **settings)
    return [row["volume"] for row in result.rows]


UNAMBIGUOUS_OUTPUTS = {
    "label map, logits": lambda logits: (add_background(logits).argmax(1, keepdim=True), add_background(logits)),
    "boolean mask under a score key": lambda logits: {"pred": logits > 0, "scores": logits},
    "float mask beside the key logits": lambda logits: {"pred": (logits > 0).float(), "logits": add_background(logits)},
    "deep supervision": lambda logits: [logits, functional.avg_pool2d(logits, 3, 1, 1)],
    "probabilities, logits": lambda logits: (logits.sigmoid(), logits),
    "logits, wide features": lambda logits: (logits, logits.repeat(1, 32, 1, 1)),
    "named features first": lambda logits: FeaturesAndScores(-logits, logits),
    "logits, linear reconstruction": lambda logits: (logits, 0.55 + logits / 10),
    "soft-capped logits": lambda logits: 30 * torch.tanh(logits / 30),
    "tanh as probabilities": lambda logits: (logits.tanh() + 1) / 2,
    "two rectified channels": lambda logits: add_background(logits).relu(),
    "dataclass": lambda logits: LogitsAndLoss(logits, None),
    "namespace": lambda logits: SimpleNamespace(pred=logits, reconstruction=0.55 + logits / 10),
    "array": lambda logits: logits.numpy(),
    "tuple of arrays": lambda logits: (logits.numpy(), None),
    "interpolated logits": interpolate_bicubically,
    "clamped probabilities": lambda logits: interpolate_bicubically(logits.sigmoid()).clamp(0, 1),
}
AMBIGUOUS_OUTPUTS = {
    "reconstruction, two logits": lambda logits: (0.7 + 0.01 * logits, add_background(logits)),
    "reconstruction, one logit": lambda logits: (0.7 + 0.2 * logits.sigmoid(), logits),
    "reconstruction, 16 logits": lambda logits: (0.7 + 0.01 * logits, logits.repeat(1, 16, 1, 1)),
    "linear reconstruction, logits": lambda logits: (0.5 + logits / 10 + 0.05, logits),
    "rescaled reconstruction, logits": lambda logits: (300 + 20 * logits, logits),
    "reconstruction, probabilities": lambda logits: ((0.5 + logits / 10).clamp(0, 1), (logits - 8).sigmoid()),
    "reconstruction under a score key": lambda logits: {"output": 0.55 + logits / 10, "mask": logits},
    "distance map, logits": lambda logits: (torch.tanh(-logits), logits),
    "score keys with different shapes": lambda logits: {"out": logits.repeat(1, 4, 1, 1), "seg": logits},
    "score keys with opposite values": lambda logits: {"out": -logits, "seg": logits},
    "float mask under a score key": lambda logits: {"pred": (logits > 0).float(), "scores": logits},
}
MODIFIED_ACTIVATIONS = {
    "interpolated sigmoid": lambda logits: interpolate_bicubically(logits.sigmoid()),
    "interpolated softmax": lambda logits: interpolate_bicubically(add_background(logits).softmax(1)),
    "percentage": lambda logits: 100 * logits.sigmoid(),
    "log-sigmoid": functional.logsigmoid,
    "logarithm of a sigmoid": lambda logits: logits.sigmoid().log(),
    "foreground of a log-softmax": lambda logits: add_background(logits).log_softmax(1)[:, 1:],
}


@pytest.mark.parametrize("name", UNAMBIGUOUS_OUTPUTS)
def test_unambiguous_output_gives_the_correct_mask(name):
    assert estimate_volumes(UNAMBIGUOUS_OUTPUTS[name]) == [RECTANGLE_AREA]


@pytest.mark.parametrize("name", AMBIGUOUS_OUTPUTS)
@pytest.mark.parametrize("inferer", [None, SlidingWindowInferer(16), lambda images, network: network(images)])
def test_ambiguous_output_is_refused(name, inferer):
    with pytest.raises(InputError, match="several outputs"):
        estimate_volumes(AMBIGUOUS_OUTPUTS[name], inferer=inferer)


def test_untrained_deep_supervision_heads_are_accepted():
    torch.manual_seed(0)
    network = nets.BasicUNetPlusPlus(2, features=(4,) * 6, dropout=0.1, deep_supervision=True)
    assert sigmadice.estimate(network, IMAGES, passes=2).variance.max() > 0


@pytest.mark.parametrize("value", [2, 2.0])
def test_label_map_is_refused(value):
    with pytest.raises(InputError, match="label map"):
        estimate_volumes(lambda logits: value * (logits > 0), sampler="auto")


def test_noise_from_the_global_generator_depends_only_on_the_seed():
    network = ThresholdNetwork(lambda logits: logits + torch.randn_like(logits)).eval()
    means = []
    for global_seed in (0, 1):
        torch.manual_seed(global_seed)
        means.append(sigmadice.estimate(network, IMAGES, passes=2).mean)
    assert torch.equal(*means)


@pytest.mark.parametrize("name", MODIFIED_ACTIVATIONS)
def test_modified_activation_is_refused(name):
    with pytest.raises(InputError, match="`activation` would be applied twice"):
        estimate_volumes(MODIFIED_ACTIVATIONS[name])


@pytest.mark.parametrize(
    ("activation", "name"),
    [
        (torch.tanh, "tanh"),
        (functional.hardtanh, "hardtanh"),
        (lambda logits: 2 * logits.sigmoid() - 1, "sigmoid"),
        (torch.relu, "relu"),
        (functional.softplus, "softplus"),
    ],
)
def test_activation_that_gives_neither_logits_nor_probabilities_is_refused(activation, name):
    with pytest.raises(InputError, match=f"ends in a {name}"):
        estimate_volumes(activation)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_modified_activation_in_torchscript_is_refused():
    network = torch.jit.trace(ThresholdNetwork(functional.logsigmoid).eval(), IMAGES)
    with pytest.raises(InputError, match="`activation` would be applied twice"):
        sigmadice.estimate(network, IMAGES)


def test_inferer_that_sums_probabilities_is_refused_and_one_that_averages_is_not():
    def sum_flips(images, network):
        return network(images) + network(images.flip(-1)).flip(-1)

    with pytest.raises(InputError, match="`activation` would be applied twice"):
        estimate_volumes(torch.sigmoid, inferer=sum_flips)
    assert estimate_volumes(torch.sigmoid, inferer=lambda *args: sum_flips(*args) / 2) == [RECTANGLE_AREA]


def test_logits_that_are_never_positive_give_an_empty_mask():
    assert estimate_volumes(lambda logits: -1 - logits.abs()) == [0]
