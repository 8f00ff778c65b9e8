"""Safe loading of a network's weights, and their digest."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

from sigmadice.errors import InputError
from sigmadice.sampling.optimization.torch_internals import COMPILED_MODULE_ATTRIBUTE, get_script_constants
from sigmadice.sampling.wrappers import CallableNetwork, unwrap_network

STATE_DICT_KEYS = ("model", "state_dict", "network", "net", "model_state_dict")
# Of `torch.compile` and the data-parallel wrappers, which can be nested in either order.
WRAPPER_PREFIXES = (f"{COMPILED_MODULE_ATTRIBUTE}.", "module.", f"{COMPILED_MODULE_ATTRIBUTE}.")
MAX_ERROR_DETAIL_LENGTH = 300


def read_state_dict(path: Path) -> Any:
    """Read a weights file onto the CPU, without executing code from it.

    Args:
        path: A checkpoint with a state dict at its top level, or under one of `STATE_DICT_KEYS`.

    Returns:
        The state dict, or whatever else the file holds.

    Raises:
        InputError: If the file is missing or unreadable.
    """
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise InputError(f"{path}: damaged, or holds more than plain weights ({type(error).__name__})") from None
    if isinstance(state, Mapping):
        state = next((state[key] for key in STATE_DICT_KEYS if isinstance(state.get(key), Mapping)), state)
    return state


def load_weights(network: nn.Module, path: Path) -> nn.Module:
    """Load a complete state dict into `network`, without executing code from the file.

    Args:
        network: A module, or a wrapper of one.
        path: A checkpoint with a state dict at its top level, or under one of `STATE_DICT_KEYS`.

    Returns:
        `network`.

    Raises:
        InputError: If the file is missing or unreadable, or its keys or shapes are not those of `network`.
    """
    state = read_state_dict(path)
    try:
        module = unwrap_network(network)
        if isinstance(module, CallableNetwork) and len(module.networks) == 1:
            module = unwrap_network(module.networks[0])
        if state.keys() != module.state_dict().keys():
            for prefix in WRAPPER_PREFIXES:
                consume_prefix_in_state_dict_if_present(state, prefix)
        module.load_state_dict(state)
    except (RuntimeError, TypeError, AttributeError) as error:
        detail = " ".join(str(error).split())[:MAX_ERROR_DETAIL_LENGTH]
        raise InputError(f"{path}: does not fit the network: {detail}") from None
    return network


def compute_weights_digest(networks: Sequence[Any]) -> str:
    """Hash the tensors of `networks`. A network and any wrapper of it have the same digest.

    Args:
        networks: Modules, wrappers or callables. Their order matters.

    Returns:
        The hexadecimal SHA-256.
    """
    digest = hashlib.sha256()
    for network in networks:
        for tensor in _get_weights(unwrap_network(network)):
            digest.update(tensor.flatten().view(torch.uint8).cpu().numpy().data)
    return digest.hexdigest()


def _get_weights(network: nn.Module) -> list[torch.Tensor]:
    """Return the tensors of the state dict, or without any, the constants of frozen TorchScript."""
    tensors = [value for value in network.state_dict().values() if isinstance(value, torch.Tensor)]
    return tensors or [
        tensor
        for module in network.modules()
        if isinstance(module, torch.jit.ScriptModule) and hasattr(module, "forward")
        for tensor in get_script_constants(module)
    ]
