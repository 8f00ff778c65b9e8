"""Other implementations of sampling. Each wrapper may modify its network, and returns a module that runs one pass."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType

import numpy as np
import torch
from torch import nn


def wrap_for_plain_loop(network: nn.Module) -> nn.Module:
    """Enable a network's randomness as a user's own loop would, with batch norm in evaluation mode."""
    if hasattr(network, "start_sampling"):
        return network.train().apply(lambda layer: isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.eval())
    return network.eval().apply(lambda layer: isinstance(layer, nn.modules.dropout._DropoutNd) and layer.train())


def wrap_with_baal(network: nn.Module) -> nn.Module:
    """Apply Baal's dropout, with its cache of the deterministic layers."""
    dropout_network = _import_submodule("baal.bayesian.dropout").MCDropoutModule(network)
    return _import_submodule("baal.bayesian.caching_utils").MCCachingModule(dropout_network).eval()


def wrap_with_torch_uncertainty(network: nn.Module) -> nn.Module:
    """Apply TorchUncertainty's dropout with one pass per call, which suits sliding windows and is faster on a CPU."""
    return _import_submodule("torch_uncertainty.methods.mc_dropout").mc_dropout(network, 1, on_batch=False).eval()


PEER_WRAPPERS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "plain loop": wrap_for_plain_loop,
    "Baal": wrap_with_baal,
    "TorchUncertainty": wrap_with_torch_uncertainty,
}


def accumulate_passes(
    network: nn.Module, images: torch.Tensor, inferer: Callable, pass_count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the sums of the probabilities and of their squares, which is the least that a user's loop would keep."""
    probability_sum = torch.zeros((), device=images.device)
    square_sum = torch.zeros((), device=images.device)
    for _ in range(pass_count):
        output = inferer(images, network)
        is_sde = getattr(network, "training", False) and hasattr(network, "sample_data_draws")
        logits = network.sample_data_draws(output, np.random.default_rng(0)) if is_sde else output[:, None]
        probabilities = logits.softmax(2) if logits.shape[2] > 1 else logits.sigmoid()
        probability_sum = probability_sum + probabilities.sum(1)
        square_sum = square_sum + probabilities.square().sum(1)
    return probability_sum, square_sum


def _import_submodule(module_name: str) -> ModuleType:
    """Import a module without its packages' `__init__`, which would import torchvision, Lightning and more."""
    name_parts = module_name.split(".")
    for depth in range(1, len(name_parts)):
        package_name = ".".join(name_parts[:depth])
        if package_name not in sys.modules:
            spec = importlib.util.find_spec(package_name)
            assert spec is not None, f"{package_name} is not installed; run scripts/benchmark"
            sys.modules[package_name] = importlib.util.module_from_spec(spec)
    return importlib.import_module(module_name)
