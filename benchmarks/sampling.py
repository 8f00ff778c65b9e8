"""The time of twenty passes, compared with a plain loop, Baal and TorchUncertainty."""

import argparse
import copy
from functools import partial
from statistics import geometric_mean

import torch
from torch import nn

from benchmarks.measurement import Cost, MarkdownTable, measure_call
from benchmarks.networks import NETWORKS, InputSpecification, create_monai_unet, list_inputs
from benchmarks.peers import PEER_WRAPPERS, accumulate_passes
from sigmadice.estimation import Estimator

PASS_COUNT = 20
# A peer's loop is timed over this many passes, after one that fills Baal's cache. Every later pass costs the same.
TIMED_PASS_COUNT = 5


@torch.no_grad()
def run_benchmark(options: argparse.Namespace) -> None:
    """Print a row for each network and input size, and the geometric mean of the ratios."""
    table = MarkdownTable(f"Sampling: {PASS_COUNT} passes")
    device = options.device
    Estimator()(create_monai_unet(2, "instance").to(device), torch.randn(1, 1, 32, 32))  # Imports the libraries.
    for name, (spatial_dims, create_network) in NETWORKS.items():
        torch.manual_seed(0)
        network = create_network().to(device).eval()
        for specification in list_inputs(spatial_dims):
            with torch.autocast("cuda", enabled=device != "cpu"):
                measurements = _compare_with_peers(network, specification, device)
            table.add_row({"network": name, "input": specification.name} | measurements)
    for column in ("ratio", "ratio, first call"):
        ratios = [row[column] for row in table.rows]
        print(f"\n{column}: geometric mean {geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")


def _compare_with_peers(network: nn.Module, specification: InputSpecification, device: str) -> dict[str, object]:
    images = torch.randn(specification.shape, device=device)
    inferer = specification.inferer

    def measure_loop(wrapped_network: nn.Module) -> Cost:
        accumulate_passes(wrapped_network, images, inferer, 1)
        cost = measure_call(partial(accumulate_passes, wrapped_network, images, inferer, TIMED_PASS_COUNT), device)
        return Cost(cost.seconds * PASS_COUNT / TIMED_PASS_COUNT, cost.megabytes)

    # The libraries support only dropout.
    peer_names = ["plain loop"] if hasattr(network, "sample_data_draws") else PEER_WRAPPERS
    peer_costs = {name: measure_loop(PEER_WRAPPERS[name](copy.deepcopy(network))) for name in peer_names}
    best_peer_cost = min(peer_costs.values(), key=lambda cost: cost.seconds)
    deterministic_cost = measure_loop(network)
    estimate = partial(Estimator("auto", PASS_COUNT), network, images, inferer)
    first_call_cost = measure_call(estimate, device)
    second_call_cost = measure_call(estimate, device)
    return {
        **{f"{name}, s": peer_costs[name].seconds if name in peer_costs else None for name in PEER_WRAPPERS},
        "no randomness, s": deterministic_cost.seconds,
        "sigmadice, s": second_call_cost.seconds,
        "ratio": best_peer_cost.seconds / second_call_cost.seconds,
        "ratio, first call": best_peer_cost.seconds / first_call_cost.seconds,
        "peer, MB": round(best_peer_cost.megabytes),
        "sigmadice, MB": round(first_call_cost.megabytes),
    }
