"""The private torch APIs behave as sampling expects. After a torch upgrade, a failure names the API that changed."""

import re
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

from sigmadice.sampling.optimization import torch_internals

PRIVATE_API_PATTERN = re.compile(
    r"torch[\w.]*\._[a-z]\w*[.(]|from torch[\w.]*( import |\.)_|ops\.mkldnn"
    r"|\b(_modules|_parameters|_forward_\w*hooks\w*|_orig_mod)\b"
)
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")


@pytest.fixture
def features():
    torch.manual_seed(0)
    return torch.randn(2, 3, 9, 8).contiguous(memory_format=torch.channels_last)


def test_no_other_sampling_module_uses_a_private_api():
    internals_path = Path(torch_internals.__file__)
    package_directory = internals_path.parents[2]
    paths = {*package_directory.glob("sampling/**/*.py"), package_directory / "inferers.py"} - {internals_path}
    assert [path.name for path in paths if PRIVATE_API_PATTERN.search(path.read_text(encoding="utf-8"))] == []


@needs_onednn
@torch.no_grad()
def test_convolution_operators_equal_the_public_convolution(features):
    conv = nn.Conv2d(3, 4, 3, stride=2, padding=1)
    geometry = [[1, 1], [2, 2], [1, 1], 1]
    weight = torch_internals.pack_convolution_weight(conv.weight, geometry, features.shape)
    output = torch_internals.apply_convolution(features, weight, conv.bias, geometry, slope=0.1)
    expected = functional.leaky_relu(conv(features), 0.1)
    torch.testing.assert_close(output, expected)
    assert output.is_contiguous(memory_format=torch.channels_last)
    torch_internals.add_convolution(output, features, weight, conv.bias, geometry)
    torch.testing.assert_close(output, expected + conv(features))


@needs_onednn
@torch.no_grad()
def test_transposed_convolution_operators_equal_the_public_convolution(features):
    conv = nn.ConvTranspose2d(3, 4, 3, stride=2, padding=1, output_padding=(1, 0))
    geometry = [[1, 1], [1, 0], [2, 2], [1, 1], 1]
    weight = torch_internals.pack_transposed_weight(conv.weight, geometry, features.shape)
    actual = torch_internals.apply_transposed_convolution(features, weight, conv.bias, geometry)
    torch.testing.assert_close(actual, conv(features))


def test_interceptor_receives_inactive_dropout_in_inference_mode(features):
    calls = []

    def record_operator(name, operator, args, kwargs):
        calls.append((name, *args[1:]))
        return operator(*args, **kwargs)

    with torch.inference_mode(), torch_internals.OperatorInterceptor(record_operator):
        functional.dropout(features, 0.25, training=False)
    assert calls == [("dropout", 0.25, False)]


def test_tree_functions_keep_the_containers():
    tree = {"pair": namedtuple("Pair", ["tensor", "number"])(torch.ones(()), 2)}
    assert torch_internals.tree_leaves(tree) == [1, 2]
    assert torch_internals.tree_unflatten(*torch_internals.tree_flatten(tree)) == tree
    assert torch_internals.tree_map_only(torch.Tensor, torch.neg, tree)["pair"].tensor == -1


@pytest.mark.parametrize("register_hook", [nn.Module.register_forward_hook, nn.Module.register_forward_pre_hook])
def test_hook_attributes_hold_all_forward_hooks(register_hook):
    layer = nn.Identity()
    assert not torch_internals.has_hooks(layer)
    register_hook(layer, print, with_kwargs=True)
    assert torch_internals.has_hooks(layer)
    assert {name for name in vars(layer) if name.startswith("_forward")} == set(torch_internals.HOOK_ATTRIBUTES)


def test_shallow_copy_has_its_own_children_and_parameters():
    layer = nn.Conv2d(1, 1, 1)
    network = nn.Sequential(layer, layer)
    network_copy = torch_internals.copy_module_shallowly(network)
    torch_internals.set_child(network_copy, "1", torch_internals.copy_module_shallowly(layer))
    network_copy[1].bias = None
    assert torch_internals.get_children(network) == {"0": layer, "1": layer}
    assert network_copy[1].weight is layer.weight
    assert layer.bias is not None


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_frozen_torchscript_holds_its_weights_as_constants():
    layer = nn.Conv2d(1, 2, 1, bias=False).eval()
    (constant,) = torch_internals.get_script_constants(torch.jit.freeze(torch.jit.script(layer)))
    assert torch.equal(constant, layer.weight)


@pytest.mark.slow
def test_compiled_objects_refer_to_their_source():
    layer = nn.Identity()
    wrapper = torch.compile(layer, backend="eager")
    assert type(wrapper).__name__ == torch_internals.COMPILED_WRAPPER_CLASS_NAME
    assert getattr(wrapper, torch_internals.COMPILED_MODULE_ATTRIBUTE) is layer

    def negate(tensor):
        return -tensor

    assert getattr(torch.compile(negate, backend="eager"), torch_internals.COMPILED_SOURCE_ATTRIBUTE) is negate
