"""The fast paths give the draws of the plain forward pass, and log which of them runs."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from monai.networks import nets
from torch import nn

from sigmadice.networks import UNet
from sigmadice.sampling.optimization import fast_forward, torch_internals
from sigmadice.sampling.passes import PassRunner
from sigmadice.sampling.sampler import Sampler

DRAW_KEY = (0, 0)
NETWORK_FACTORIES = {
    "sigmadice 2D": lambda: UNet(2, 1, 2, [4, 8, 8, 8], [[2, 2]] * 3),
    "sigmadice 3D": lambda: UNet(3, 1, 3, [4, 8, 8], [[2, 2, 1], [2, 2, 2]]),
    "batch norm": lambda: nets.UNet(2, 1, 2, (4, 8, 16), (2, 2), num_res_units=2, norm="batch", dropout=0.3),
    "instance norm": lambda: nets.UNet(2, 1, 1, (4, 8, 16), (2, 2), dropout=0.3),
    "UNet 3D": lambda: nets.UNet(3, 1, 2, (4, 8, 16), (2, 2), num_res_units=1, dropout=0.3),
    "BasicUNet": lambda: nets.BasicUNet(2, 1, 2, (4, 4, 8, 8, 8, 4), dropout=0.3),
    "SegResNet 3D": lambda: nets.SegResNet(3, 8, 1, 2, dropout_prob=0.3),
    "DynUNet": lambda: nets.DynUNet(2, 1, 2, [3] * 3, [1, 2, 2], [2, 2], [4, 8, 8], dropout=0.3, res_block=True),
}


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def info_log(caplog, monkeypatch):
    """The log records of level INFO and above, even after a bundle's logging.conf has disabled the logger."""
    monkeypatch.setattr(fast_forward.logger, "disabled", False)
    caplog.set_level(logging.INFO, logger="sigmadice")
    return caplog


def get_spatial_dims(network_name):
    return 3 if network_name.endswith("3D") else 2


def randomize_batch_norms(network):
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d):
            layer.running_mean.normal_()
            layer.running_var.uniform_(0.5, 2)
    return network


def create_fast_and_plain_runners(network, pass_count=5):
    return [PassRunner([network], Sampler(dropout=True), pass_count, rewrite) for rewrite in (True, False)]


@torch.no_grad()
def sample_logits(runner, image, key=DRAW_KEY):
    return torch.cat(list(runner(image, None, key)))


def assert_fast_equals_plain(network, images):
    """Return the `FastForward` that ran."""
    fast_runner, plain_runner = create_fast_and_plain_runners(network)
    for case_index, image in enumerate(images):
        actual = sample_logits(fast_runner, image, (0, case_index))
        expected = sample_logits(plain_runner, image, (0, case_index))
        torch.testing.assert_close(actual, expected, atol=2e-4 * expected.abs().max(), rtol=0)
        assert not torch.equal(expected[0], expected[1])
    return fast_runner.members[0].forward


@pytest.mark.parametrize("name", NETWORK_FACTORIES)
@pytest.mark.parametrize("allows_lowering", [True, False])
def test_fast_path_is_selected_and_equals_the_plain_path(name, allows_lowering, monkeypatch):
    monkeypatch.setattr(fast_forward, "find_lowering_obstacle", lambda _: None if allows_lowering else "disabled")
    spatial_dims = get_spatial_dims(name)
    network = randomize_batch_norms(NETWORK_FACTORIES[name]())
    sides = (32, 48) if spatial_dims == 2 else (16, 24)
    forward = assert_fast_equals_plain(network, [torch.randn(1, *[side] * spatial_dims) for side in sides])
    (selected,) = forward.selected_forwards.values()
    assert selected.batches_passes
    assert selected.uses_threads == allows_lowering


@pytest.mark.gpu
@pytest.mark.parametrize("name", NETWORK_FACTORIES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 2e-4), (torch.float16, 0.02), (torch.bfloat16, 0.1)])
def test_gpu_fast_path_has_the_draws_of_the_plain_path(name, dtype, tolerance):
    network = randomize_batch_norms(NETWORK_FACTORIES[name]()).cuda()
    image = torch.randn(1, *[32] * get_spatial_dims(name)).cuda()
    fast_runner, plain_runner = create_fast_and_plain_runners(network)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = sample_logits(plain_runner, image)
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            actual = sample_logits(fast_runner, image)
    torch.testing.assert_close(actual.float(), expected, atol=tolerance * expected.abs().max(), rtol=0)
    assert fast_runner.members[0].forward.selected_forwards[False].batches_passes


class EdgeCaseNetwork(nn.Module):
    """Has a `behavior` that a naive graph rewrite would get wrong."""

    def __init__(self, behavior):
        super().__init__()
        self.behavior = behavior
        self.encoder = nn.Conv2d(1, 4, 1)
        self.dropout = nn.Dropout(0.5)
        self.decoder = nn.Conv2d(4, 1, 1)

    def forward(self, images):
        features = self.encoder(images)
        if self.behavior == "overwrites deterministic features":
            return self.decoder(features.add_(self.dropout(features)))
        if self.behavior == "reuses the input of dropout":
            features = self.encoder(images + self.dropout(images))
            return self.decoder(self.dropout(features) + features)
        if self.behavior == "branches on values":
            return self.decoder(self.dropout(features) * (2 if images.mean() > 0 else 3))
        if self.behavior == "checks a type":
            return self.decoder(self.dropout(features) + (1 if isinstance(images, torch.Tensor) else 0))
        if self.behavior == "reduces over the batch":
            return self.decoder(self.dropout(features) - self.dropout(features).mean(0))
        return self.decoder(self.dropout(features).view(images.shape[0], 4, -1).view_as(features))


@pytest.mark.parametrize(
    "behavior",
    [
        "overwrites deterministic features",
        "reuses the input of dropout",
        "branches on values",
        "checks a type",
        "reduces over the batch",
        "takes views",
    ],
)
def test_edge_case_network_equals_the_plain_path(behavior):
    images = [torch.rand(1, 8, 8), -torch.rand(1, 8, 8)]
    assert assert_fast_equals_plain(EdgeCaseNetwork(behavior), images).selected_forwards


def test_weight_norm_and_hooks_are_applied():
    with pytest.warns(FutureWarning):
        normalized_conv = nn.utils.weight_norm(nn.Conv2d(1, 4, 1))
    network = nn.Sequential(normalized_conv, nn.BatchNorm2d(4), nn.Dropout(), nn.Conv2d(4, 1, 1))
    network[1].register_forward_hook(lambda _, __, output: output * 3)
    assert assert_fast_equals_plain(randomize_batch_norms(network), [torch.randn(1, 8, 8)]).selected_forwards


def test_worker_threads_change_neither_the_draws_nor_the_thread_count():
    network = NETWORK_FACTORIES["instance norm"]()
    image = torch.randn(1, 32, 32)
    original_thread_count = torch.get_num_threads()
    logits = []
    try:
        for thread_count in (1, 3):
            torch.set_num_threads(thread_count)
            logits.append(sample_logits(PassRunner([network], Sampler(dropout=True), 7), image))
            count_in_new_thread = ThreadPoolExecutor().submit(torch.get_num_threads).result()
            assert torch.get_num_threads() == count_in_new_thread == thread_count
    finally:
        torch.set_num_threads(original_thread_count)
    torch.testing.assert_close(*logits)


def test_autocast_selects_the_graph_path_with_the_same_draws(info_log):
    network = randomize_batch_norms(NETWORK_FACTORIES["batch norm"]())
    image = torch.randn(1, 32, 32)
    fast_runner, plain_runner = create_fast_and_plain_runners(network, pass_count=3)
    expected = sample_logits(plain_runner, image)
    with torch.autocast("cpu", torch.bfloat16):
        actual = sample_logits(fast_runner, image)
    member = fast_runner.members[0]
    assert member.forward.selected_forwards[False] is not member.plain_forward
    torch.testing.assert_close(actual, expected, atol=0.03 * expected.abs().max(), rtol=0)
    assert "Not using the oneDNN path: autocast is enabled." in info_log.messages
    assert "Sampling on the graph path" in info_log.text


def test_selected_path_is_logged_once(info_log):
    assert_fast_equals_plain(NETWORK_FACTORIES["batch norm"](), torch.randn(2, 1, 16, 16))
    assert info_log.messages == ["Sampling on the oneDNN path (batched passes: True, worker threads: True)."]


def test_missing_onednn_operator_is_logged_and_the_graph_path_runs(info_log, monkeypatch):
    monkeypatch.setattr(torch_internals, "pack_convolution_weight", lambda *_: torch.ops.mkldnn.removed_operator)
    assert_fast_equals_plain(NETWORK_FACTORIES["batch norm"](), [torch.randn(1, 16, 16)])
    rejection, selection = info_log.messages
    assert rejection.startswith("Not using the oneDNN path")
    assert "removed_operator" in rejection
    assert selection.startswith("Sampling on the graph path")


def test_incorrect_onednn_operator_is_logged_and_the_graph_path_runs(info_log, monkeypatch):
    apply_convolution = torch_internals.apply_convolution
    monkeypatch.setattr(torch_internals, "apply_convolution", lambda *args: apply_convolution(*args) + 1)
    assert_fast_equals_plain(NETWORK_FACTORIES["batch norm"](), [torch.randn(1, 16, 16)])
    rejection, selection = info_log.messages
    assert rejection.startswith("Not using the oneDNN path: its output differs")
    assert selection.startswith("Sampling on the graph path")


def test_reason_for_the_plain_path_is_logged(info_log):
    network = NETWORK_FACTORIES["batch norm"]()
    PassRunner([lambda images: network(images)], Sampler(dropout=True), 2)
    assert info_log.messages == ["Sampling on the plain path: the network is a callable and not a module."]


def test_failure_after_the_probe_is_logged_once_and_the_plain_path_runs(info_log, monkeypatch):
    monkeypatch.setattr(fast_forward.RewrittenForward, "__call__", lambda *_: 1 / 0)
    assert_fast_equals_plain(NETWORK_FACTORIES["batch norm"](), torch.randn(2, 1, 16, 16))
    _, fallback = info_log.messages
    assert fallback.startswith("Sampling windows of shape (1, 1, 16, 16) on the plain path")
    assert "ZeroDivisionError" in fallback
