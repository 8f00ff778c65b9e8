"""Conversion of a wrapped network or a plain callable to an `nn.Module`."""

from collections.abc import Callable
from typing import Any

from torch import nn

from sigmadice.errors import InputError
from sigmadice.sampling.optimization.torch_internals import has_hooks
from sigmadice.sampling.references import find_reachable, get_references, get_wrapped_name


class CallableNetwork(nn.Module):
    """A module that wraps a callable.

    Args:
        function: A callable that is no `nn.Module`.

    Attributes:
        networks: The modules that `function` refers to.
    """

    def __init__(self, function: Callable) -> None:
        super().__init__()
        reachable = find_reachable(
            [function], lambda value: () if isinstance(value, nn.Module) else get_references(value)
        )
        self.function = function
        self.networks = nn.ModuleList(value for value in reachable.values() if isinstance(value, nn.Module))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the wrapped callable.

        Args:
            args: The positional arguments of the wrapped object.
            kwargs: The keyword arguments of the wrapped object.

        Returns:
            Its output.
        """
        return self.function(*args, **kwargs)


def unwrap_network(network: Any) -> nn.Module:
    """Remove the wrappers of `network`, without copying or modifying it.

    Args:
        network: A module; a `torch.compile`, `DataParallel`, `DistributedDataParallel` or MONAI Deploy wrapper; or any
            callable. A wrapper that has forward hooks is kept, because they can change the output.

    Returns:
        The module that `network` calls, or a `CallableNetwork` for any other callable.

    Raises:
        InputError: If `network` is not callable.
    """
    if not isinstance(network, nn.Module):
        # MONAI Deploy loads the weights at the first access to `predictor`.
        predictor = getattr(network, "predictor", None)
        if predictor is not None and (type(network).__name__ == "TorchScriptModel" or not callable(network)):
            return unwrap_network(predictor)
        if not callable(network) or isinstance(network, type):
            raise InputError(f"network must be a torch module or a callable, not {type(network).__name__}")
        return CallableNetwork(network)
    name = get_wrapped_name(network)
    if name and not has_hooks(network):
        return unwrap_network(getattr(network, name))
    return network
