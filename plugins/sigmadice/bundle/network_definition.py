"""The network's definition: training records it from its config, and evaluation and inference build from the record.

So a bundle defines its network once, as `network_def` in the train config. The record is in the metadata because that
is all that MONAI's tools, such as `verify_net_in_out`, pass to a config besides the config itself.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from monai.bundle import ConfigParser
from torch import nn

from sigmadice.bundle.settings import PATH_SETTING_NAMES, escape_path
from sigmadice.data.plan import Plan

NETWORK_ID = "network_def"
# `instantiate_network` supplies these.
SUPPLIED_IDS = ("bundle_root", "plan", "_meta_")
# These are recorded as null: they exist only during training, and may identify patients.
TRAINING_ONLY_IDS = ("data", "structures", *PATH_SETTING_NAMES)


def serialize_network_definition(config: Mapping[str, Any]) -> str:
    """Extract `network_def`, the ids that it depends on, and the imports from a train config.

    Args:
        config: the config with its overrides, and with macros expanded.

    Returns:
        A config as JSON text. As a JSON object, MONAI would evaluate it with the rest of the metadata.
    """
    definition = {}
    pending_ids = ["imports", NETWORK_ID]
    while pending_ids:
        config_id = pending_ids.pop()
        if config_id in config and config_id not in definition and config_id not in SUPPLIED_IDS:
            definition[config_id] = None if config_id in TRAINING_ONLY_IDS else config[config_id]
            pending_ids += re.findall(r"@(\w+)", json.dumps(definition[config_id]))
    return json.dumps(definition)


def instantiate_network(
    definition: str, plan: Plan, bundle_root: str, record: Mapping[str, Any], overrides: Mapping[str, Any]
) -> nn.Module:
    """Build an untrained network.

    Args:
        definition: the result of `serialize_network_definition`.
        plan: the value of `@plan`.
        bundle_root: the value of `@bundle_root`.
        record: the value of `@_meta_#sigmadice`.
        overrides: arguments of the network that replace those in `definition`.

    Returns:
        The value of `network_def`.
    """
    supplied = {"plan": plan, "bundle_root": escape_path(bundle_root), "_meta_": {"sigmadice": dict(record)}}
    parser = ConfigParser(json.loads(definition) | supplied)
    parser.update({f"{NETWORK_ID}::{name}": value for name, value in overrides.items()})
    return parser.get_parsed_content(NETWORK_ID)
