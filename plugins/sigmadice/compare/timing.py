"""The training and inference times of the compared networks."""

import time
from itertools import islice
from statistics import mean

from sigmadice.compare.jobs import MethodJob
from sigmadice.jobs.store import WEIGHTS_PATH
from sigmadice.stats.methods import METHODS

TIMED_CASE_COUNT = 5


def read_clock(device: str) -> float:
    """Read the clock that other programs on the machine disturb least.

    Args:
        device: a torch device name.

    Returns:
        Seconds: on a CPU, the process time of all threads; on a GPU, wall time after its queue has drained.
    """
    if device == "cpu":
        return time.process_time()
    import torch

    torch.cuda.synchronize(device)
    return time.perf_counter()


def measure_inference_cost(job: MethodJob, method_name: str, device: str) -> dict[str, float]:
    """Measure one method from a preprocessed image to its maps, without reading, measuring or writing.

    Args:
        job: a job whose training stage is complete.
        method_name: a key of `METHODS`.
        device: a torch device name.

    Returns:
        `parameters`, summed over the members, and the mean `inference_seconds` per case.
    """
    import copy

    import torch
    from monai.bundle import ConfigParser

    from sigmadice.sampling.checkpoints import load_weights
    from sigmadice.sampling.decoder import OutputDecoder
    from sigmadice.sampling.prediction import accumulate_draws
    from sigmadice.sampling.sampler_selection import create_pass_runner
    from sigmadice.tensors import strip_metadata

    method = METHODS[method_name]
    bundle_root = job.get_bundle_directory()
    parser = ConfigParser()
    parser.read_config(bundle_root / "configs/evaluate.json")
    parser.update(
        {"bundle_root": str(bundle_root), "dataset_dir": str(job.patient_path), "part": job.part, "device": device}
    )
    network, inferer, plan, loader = map(parser.get_parsed_content, ("network", "inferer", "plan", "dataloader"))
    members = [
        load_weights(copy.deepcopy(network), job.get_bundle_directory(member_index) / WEIGHTS_PATH)
        for member_index in range(len(job.member_seeds))
    ]
    images = [strip_metadata(batch["image"])[0].to(device) for batch in islice(loader, TIMED_CASE_COUNT)]
    decoder = OutputDecoder.from_channel_count(plan.out_channels, plan.activation, plan.threshold)
    durations = []
    with torch.no_grad():
        sampler = method.sampler if method.is_random else "tta"
        pass_runner = create_pass_runner(members, sampler, job.settings.passes, images[0], inferer)
        for image in [images[0], *images]:  # The first call also prepares the network, and is not counted.
            start_time = read_clock(device)
            if method.is_random:
                accumulate_draws(pass_runner(image, inferer, (0, 0)), lambda _: decoder)
            else:
                accumulate_draws([pass_runner.predict_deterministic(image, inferer)[None]], lambda _: decoder)
            durations.append(read_clock(device) - start_time)
    parameter_count = sum(parameter.numel() for member in members for parameter in member.parameters())
    return {"parameters": parameter_count, "inference_seconds": mean(durations[1:])}
