"""Wrapped, compiled and scripted networks, structured outputs, functional dropout and final activations."""

import functools
import threading
from collections import namedtuple

import pytest
import torch
from monai.inferers import SimpleInferer, SlidingWindowInferer
from monai.networks import nets
from torch import nn
from torch.nn import functional

import sigmadice
from sigmadice.errors import InputError
from sigmadice.estimation import Estimator
from sigmadice.inferers import UncertaintyInferer
from sigmadice.measures.case import measure_case
from sigmadice.sampling.checkpoints import compute_weights_digest, load_weights

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.*not supported"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
]

IMAGES = torch.randn(2, 1, 16, 16, generator=torch.Generator().manual_seed(1))
Outputs = namedtuple("Outputs", ["scores", "features"])


def create_network(rate=0.3, channel_count=2, seed=0):
    torch.manual_seed(seed)
    layers = [nn.Conv2d(1, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(), nn.Dropout(rate)]
    return nn.Sequential(*layers, nn.Conv2d(6, channel_count, 1)).eval()


def estimate(network, *args, **kwargs):
    return sigmadice.estimate(network, IMAGES, *args, **{"passes": 4} | kwargs)


def assert_same_draws(actual, expected):
    # The rewritten and the plain forward pass differ by float32 rounding, about 1e-6 on these logits.
    torch.testing.assert_close(actual.maps, expected.maps, atol=2e-5, rtol=0)
    assert actual.sampler == expected.sampler
    assert [row["class"] for row in actual.rows] == [row["class"] for row in expected.rows]


class TorchScriptModel:
    """MONAI Deploy's wrapper."""

    def __init__(self, predictor):
        self.predictor = predictor

    def __call__(self, *args, **kwargs):
        return self.predictor(*args, **kwargs)


class Application:
    def __init__(self, network):
        self.lock = threading.Lock()
        self.models = {"segmentation": network}

    def predict(self, images):
        with self.lock:
            return self.models["segmentation"](images)


class Adapter(nn.Module):
    def __init__(self, network, adapt):
        super().__init__()
        self.network = network
        self.adapt = adapt

    def forward(self, images, *args, **kwargs):
        return self.adapt(self.network(images), *args, **kwargs)


WRAPPERS = {
    "data parallel": nn.DataParallel,
    "nested data parallel": lambda network: nn.Sequential(nn.DataParallel(network)),
    "deploy": TorchScriptModel,
    "closure": lambda network: lambda images: network(images),
    "default argument": lambda network: lambda images, model=network: model(images),
    "bound method": lambda network: network.forward,
    "application": lambda network: Application(network).predict,
    "partial of a closure": lambda network: functools.partial(lambda gain, images: gain * network(images), 1),
    "partial": lambda network: functools.partial(nn.Module.__call__, network),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_wrapper_has_the_draws_and_digest_of_its_unmodified_network(name):
    network = create_network().train()
    layers = list(network.modules())
    digest = compute_weights_digest([network])
    wrapper = WRAPPERS[name](network)
    assert_same_draws(estimate(wrapper, "auto"), estimate(create_network()))
    assert compute_weights_digest([wrapper]) == compute_weights_digest([network]) == digest
    assert list(network.modules()) == layers
    assert all(layer.training for layer in layers)


@pytest.mark.slow
def test_compiled_network_has_the_draws_of_the_eager_network(tmp_path):
    compile_eagerly = functools.partial(torch.compile, backend="eager")
    in_place, with_forward, with_child = (create_network() for _ in range(3))
    in_place.compile(backend="eager")
    with_forward.forward = compile_eagerly(with_forward.forward)
    with_child[3] = compile_eagerly(with_child[3])
    wrapper = compile_eagerly(nn.DataParallel(create_network()))
    function = compile_eagerly(WRAPPERS["closure"](create_network()))
    expected = estimate(create_network())
    for network in (in_place, with_forward, with_child, wrapper, function):
        assert_same_draws(estimate(network), expected)
        assert compute_weights_digest([network]) == compute_weights_digest([create_network()])
    torch.save(wrapper.state_dict(), tmp_path / "model.pt")
    assert_same_draws(estimate(load_weights(create_network(seed=3), tmp_path / "model.pt")), expected)


def test_distributed_wrapper_has_the_draws_of_its_network():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        actual = estimate(nn.Sequential(nn.parallel.DistributedDataParallel(create_network())))
    finally:
        torch.distributed.destroy_process_group()
    assert_same_draws(actual, estimate(create_network()))


def convert_to_torchscript(network, kind, directory):
    converted = torch.jit.trace(network, IMAGES) if "traced" in kind else torch.jit.script(network)
    if "loaded" in kind:
        torch.jit.save(converted, directory / "model.ts")
        converted = torch.jit.load(directory / "model.ts")
    return nn.Sequential(converted) if "nested" in kind else converted


@pytest.mark.parametrize("kind", ["scripted", "traced", "loaded scripted", "loaded traced", "nested scripted"])
def test_torchscript_is_sampled_like_the_eager_network(kind, tmp_path):
    network = convert_to_torchscript(create_network(), kind, tmp_path)
    assert_same_draws(estimate(TorchScriptModel(network), "auto"), estimate(create_network()))
    assert compute_weights_digest([network]) == compute_weights_digest([create_network()])
    torch.testing.assert_close(network(IMAGES), create_network()(IMAGES))
    without_dropout = convert_to_torchscript(create_network(rate=0.0), kind, tmp_path)
    assert_same_draws(estimate(without_dropout, "auto"), estimate(create_network(rate=0.0), "tta"))
    with pytest.raises(InputError, match="no dropout"):
        estimate(without_dropout)


def test_frozen_torchscript_networks_have_different_digests():
    members = [torch.jit.freeze(torch.jit.script(create_network(seed=seed))) for seed in (0, 1)]
    assert compute_weights_digest(members[:1]) != compute_weights_digest(members[1:])
    assert_same_draws(estimate(members, "auto"), estimate([create_network(seed=seed) for seed in (0, 1)], "auto"))


class HookedNetwork(nn.Module):
    """Passes features through a closure hook, and keeps non-leaf tensors."""

    def __init__(self):
        super().__init__()
        self.body = create_network()
        self.cache = {}
        self.body.register_forward_hook(lambda _, __, output: self.cache.update(logits=[output]))

    def forward(self, images):
        self.body(images)
        return self.cache["logits"][0]


def test_closure_hook_and_cached_activations_belong_to_the_copy():
    network = HookedNetwork().eval()
    cached = network(IMAGES)
    assert_same_draws(estimate(network), estimate(create_network()))
    assert network.cache["logits"][0] is cached


def test_hook_on_a_wrapper_is_applied():
    wrapper = nn.DataParallel(create_network())
    wrapper.register_forward_hook(lambda _, __, output: 3 * output)
    assert_same_draws(estimate(wrapper), estimate(Adapter(create_network(), lambda logits: 3 * logits)))


STRUCTURES = {
    "tuple": lambda logits: (logits, None),
    "pyramid": lambda logits: [logits[..., ::2, ::2], logits],
    "named tuple": lambda logits: Outputs(logits, logits.repeat(1, 3, 1, 1)),
    "dict": lambda logits: {"aux": -logits, "out": logits},
    "classifier": lambda logits: {"class": logits.mean((2, 3)), "map": logits},
}


@pytest.mark.parametrize("name", STRUCTURES)
def test_class_scores_are_selected_from_a_structured_output(name):
    settings = {"inferer": SlidingWindowInferer(8), "labels": IMAGES > 0}
    actual = estimate(Adapter(create_network(), STRUCTURES[name]), **settings)
    expected = estimate(create_network(), **settings)
    assert_same_draws(actual, expected)
    assert actual.rows[0]["dice_deterministic"] == expected.rows[0]["dice_deterministic"]


@pytest.mark.parametrize(
    ("adapt", "key"),
    [(lambda logits: {"a": -logits, "b": logits}, "b"), (lambda logits: (logits.repeat(1, 3, 1, 1), logits), 1)],
)
def test_ambiguous_output_needs_an_inferer_that_selects(adapt, key):
    network = Adapter(create_network(), adapt)
    with pytest.raises(InputError, match="several outputs"):
        estimate(network)
    actual = estimate(network, inferer=lambda images, predict: predict(images)[key], labels=IMAGES > 0)
    assert_same_draws(actual, estimate(create_network()))


@pytest.mark.parametrize("adapt", [lambda logits: logits.softmax(1), lambda logits: logits.flip(1)])
def test_inferer_that_mixes_channels_receives_one_pass_at_a_time(adapt):
    actual = estimate(create_network(), inferer=lambda images, predict: adapt(predict(images)))
    assert_same_draws(actual, estimate(Adapter(create_network(), adapt)))


@pytest.mark.parametrize("host_inferer", [None, SimpleInferer()])
def test_extra_arguments_reach_the_network_per_image(host_inferer):
    def adapt(logits, offsets, class_weights, *, gain):
        return gain * (logits + offsets) * class_weights.view(1, -1, 1, 1)

    offsets = torch.tensor([[0.0, 1], [2, -1]]).view(2, 2, 1, 1)
    class_weights = torch.tensor([1.0, 3])  # Has the length of the batch, but is common to its images.
    network = Adapter(create_network(), adapt)
    inferer = UncertaintyInferer(host_inferer, passes=4)
    output = inferer(IMAGES, network, offsets, class_weights, gain=2)
    assert torch.equal(output, network(IMAGES, offsets, class_weights, gain=2))
    for index in range(2):
        bound = functools.partial(adapt, offsets=offsets[index], class_weights=class_weights, gain=2)
        expected = estimate(Adapter(create_network(), bound))
        torch.testing.assert_close(inferer.last.mean[index], expected.mean[index], atol=2e-5, rtol=0)


def test_augmentation_refuses_an_extra_argument_on_the_image_grid():
    with pytest.raises(InputError, match="extra argument"):
        UncertaintyInferer(sampler="tta")(IMAGES, Adapter(create_network(), torch.add), IMAGES)


class FunctionalDropout(nn.Module):
    """Returns a constant logit times dropout's mask, so that a probability tells whether an element was dropped."""

    def __init__(self, style, layer_rate=0.0):
        super().__init__()
        self.style = style
        self.layer = nn.Dropout(layer_rate)

    def forward(self, images):
        logits = self.layer(torch.full_like(images, 30.0))
        if self.style == "flag":
            logits = functional.dropout(logits, 0.3, self.training)
        elif self.style == "guarded":
            logits = functional.dropout(logits, 0.3) if self.training else logits
        elif self.style == "rate":
            logits = functional.dropout(logits, 0.3 if self.training else 0.0)
        elif self.style == "always":
            logits = functional.dropout(logits, 0.3)
        elif self.style == "in place":
            functional.dropout(logits, 0.3, self.training, inplace=True)
        elif self.style == "channel":
            logits = functional.dropout2d(logits, 0.3, self.training)
        elif self.style == "changes output" and self.training:
            logits = functional.dropout(-logits, 0.3)
        return functional.dropout(logits, 0.3, training=False) - 15


@pytest.mark.parametrize("style", ["flag", "guarded", "rate", "always", "in place"])
@pytest.mark.parametrize("layer_rate", [0.0, 0.2])
def test_functional_dropout_runs_at_its_trained_rate(style, layer_rate):
    network = FunctionalDropout(style, layer_rate).eval()
    result = estimate(network, "auto", passes=20, labels=torch.ones_like(IMAGES))
    expected = 0.7 * (1 - layer_rate)
    standard_error = (expected * (1 - expected) / (20 * IMAGES.numel())) ** 0.5
    assert result.mean.mean().item() == pytest.approx(expected, abs=4 * standard_error)
    assert result.rows[0]["dice_deterministic"] == 1
    assert torch.equal(sigmadice.estimate(network, IMAGES.flip(0)).mean.flip(0), result.mean)
    assert not torch.equal(estimate(network, passes=20, seed=1).mean, result.mean)
    assert not network.training


def test_functional_channel_dropout_is_one_draw_across_windows():
    result = estimate(FunctionalDropout("channel"), passes=20, inferer=SlidingWindowInferer(8))
    assert set(measure_case(result.predictions[0]).passes[0]["volume"]) == {0, 256}


def test_dropout_that_training_did_not_run_or_that_cannot_be_isolated_is_refused():
    with pytest.raises(InputError, match="no dropout"):
        estimate(FunctionalDropout("never"))
    with pytest.raises(InputError, match="FunctionalDropout calls functional dropout"):
        estimate(FunctionalDropout("changes output"))


def test_functional_attention_dropout_is_keyed():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.dropout = nn.Dropout(0.5)

        def forward(self, images):
            rate = self.dropout.p if self.training else 0.0
            return functional.scaled_dot_product_attention(images, images, images, dropout_p=rate)

    first = estimate(Attention())
    torch.manual_seed(7)
    assert torch.equal(estimate(Attention()).mean, first.mean)
    assert first.variance.mean() > 0


@pytest.mark.parametrize(
    ("layer", "channel_count", "activation"),
    [
        (nn.Sigmoid(), 1, "sigmoid"),
        (nn.Sigmoid(), 3, "sigmoid"),
        (nn.Softmax(1), 3, "softmax"),
        (nn.LogSoftmax(1), 3, "softmax"),
    ],
)
def test_final_activation_is_applied_once(layer, channel_count, activation):
    network = nn.Sequential(create_network(channel_count=channel_count), layer)
    expected = estimate(network[0], activation=activation)
    assert_same_draws(estimate(network), expected)
    assert_same_draws(estimate(torch.jit.script(network), activation=activation), expected)


def test_logits_that_happen_to_lie_in_the_unit_interval_are_activated():
    images = torch.rand(1, 1, 8, 8)
    members = [Adapter(nn.Identity(), lambda logits, gain=gain: 0.5 + gain * logits) for gain in (0.05, 0.1)]
    result = sigmadice.estimate([member.forward for member in members], images, "ensemble")
    torch.testing.assert_close(result.mean, torch.stack([member(images).sigmoid() for member in members]).mean(0))


def test_activation_that_contradicts_the_network_is_refused():
    with pytest.raises(InputError, match="ends in a sigmoid"):
        estimate(nn.Sequential(create_network(), nn.Sigmoid()), activation="softmax")


@pytest.mark.parametrize("name", ["inferer", "sampler", "passes", "seed", "activation", "maps", "fast"])
def test_inferer_validates_its_arguments(name):
    with pytest.raises(InputError, match=name):
        UncertaintyInferer(**{name: "invalid"})


def test_estimator_reuses_its_copy_of_a_callable():
    estimator = Estimator(passes=2)
    predict = Application(create_network()).predict
    assert estimator.prepare_runner([predict], IMAGES[0], None) is estimator.prepare_runner(
        [predict], IMAGES[0], SimpleInferer()
    )


def test_epistemic_is_the_summed_standard_deviation_for_an_ensemble():
    members = [create_network(channel_count=1, seed=seed) for seed in range(3)]
    probabilities = torch.stack([member(IMAGES[:1]).sigmoid() for member in members]).detach()
    union_mask = (probabilities >= 0.5).any(0)
    expected = probabilities.std(0)[union_mask].sum() / probabilities.mean(0)[union_mask].sum()
    assert estimate(members, "ensemble").rows[0]["epistemic"] == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["scripted", "traced"])
def test_torchscript_unet_has_the_variance_of_a_dropout_loop(kind, tmp_path):
    torch.manual_seed(0)
    network = nets.SegResNet(2, 8, 1, 2, dropout_prob=0.3).eval()
    actual = sigmadice.estimate(convert_to_torchscript(network, kind, tmp_path), IMAGES[:1], passes=100)
    with torch.no_grad():
        expected = network.train()(IMAGES[:1].expand(400, -1, -1, -1)).softmax(1).var(0).mean()
    # Three standard errors of the ratio of variances from 100 and 400 normal draws.
    assert actual.variance.mean().item() == pytest.approx(expected.item(), rel=3 * (2 / 100 + 2 / 400) ** 0.5)
