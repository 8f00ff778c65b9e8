"""Replacement of a network's dropout layers with keyed ones, at the positions and rates of training."""

from torch import jit, nn

from sigmadice.sampling.noise import CHANNELWISE, ELEMENTWISE, ITEMWISE, KeyedDropout, NoiseLayer, SeededAttention
from sigmadice.sampling.optimization.torch_internals import get_children

SHARED_AXIS_COUNTS = {
    nn.Dropout: ELEMENTWISE,
    nn.Dropout1d: 1,
    nn.Dropout2d: CHANNELWISE,
    nn.Dropout3d: 3,
    nn.AlphaDropout: ELEMENTWISE,
    nn.FeatureAlphaDropout: CHANNELWISE,
}
ALPHA_DROPOUT_LAYERS = (nn.AlphaDropout, nn.FeatureAlphaDropout)
TRANSFORMER_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerEncoder)
# MONAI, timm and some bundles each define a stochastic depth layer with this class name.
DROP_PATH_CLASS_NAME = "DropPath"


def enable_dropout(network: nn.Module) -> None:
    """Replace each dropout layer with a keyed one. TorchScript modules are skipped.

    Args:
        network: A copy of the host's network. It is modified in place.
    """
    for parent in list(network.modules()):
        if isinstance(parent, jit.ScriptModule):
            continue
        for name, child in get_children(parent).items():
            if keyed_layer := create_keyed_dropout(child):
                setattr(parent, name, keyed_layer)
        if isinstance(parent, TRANSFORMER_LAYERS):
            parent.training = True  # In evaluation mode their fused kernel would skip the keyed layers.


def has_dropout(network: nn.Module) -> bool:
    """Search `network` for dropout layers.

    Args:
        network: A module.

    Returns:
        Whether it has one with a rate above 0.
    """
    return any(create_keyed_dropout(layer) is not None for layer in network.modules())


def create_keyed_dropout(layer: nn.Module) -> NoiseLayer | None:
    """Create the keyed equivalent of a dropout layer.

    Args:
        layer: Any module.

    Returns:
        The keyed layer, or None unless `layer` applies dropout with a rate above 0.
    """
    for layer_type, shared_axis_count in SHARED_AXIS_COUNTS.items():
        if isinstance(layer, layer_type) and layer.p > 0:
            return KeyedDropout(layer.p, shared_axis_count, is_alpha=isinstance(layer, ALPHA_DROPOUT_LAYERS))
    if isinstance(layer, nn.MultiheadAttention) and layer.dropout > 0:
        return SeededAttention(layer)
    if type(layer).__name__ == DROP_PATH_CLASS_NAME and (rate := getattr(layer, "drop_prob", 0)):
        return KeyedDropout(rate, ITEMWISE, rescale=getattr(layer, "scale_by_keep", True))
    return None
