"""Sampling one case of an evaluator's batch, and recording it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from sigmadice.data.class_matching import LabelMapping
from sigmadice.data.geometry.resampling import Grid, resample
from sigmadice.data.scans import Scan
from sigmadice.estimation import create_draw_key
from sigmadice.handlers.host.batch import HostInput
from sigmadice.handlers.host.geometry import compute_network_grid, resample_to_input_grid
from sigmadice.handlers.host.labels import convert_scan_labels
from sigmadice.handlers.host.postprocessing import HostPostprocessing
from sigmadice.runs.case_listing import CaseEntry
from sigmadice.runs.recorder import RunRecorder
from sigmadice.runs.resuming import compute_scan_key
from sigmadice.sampling.decoder import OutputDecoder, convert_to_integer_array
from sigmadice.sampling.outputs import select_logits
from sigmadice.sampling.passes import PassRunner
from sigmadice.sampling.prediction import Prediction, compute_mask, sample_draws
from sigmadice.tensors import convert_label_tensor, create_scan_from_tensors, strip_metadata


@dataclass(frozen=True)
class CaseSampler:
    """Samples and records the cases of one run.

    Attributes:
        recorder: the started recorder of the run.
        pass_runner: runs the stochastic passes of the network.
        decoder: converts the network's output to masks.
        postprocessing: the evaluator's postprocessing.
        label_mapping: converts the data set's label values to the model's.
        seed: the seed of the draws.
        deliver: "host" to report the evaluator's mask, or "mean" for the thresholded mean of the passes.
        is_cropped: whether each scan is a window that may extend beyond its image.
    """

    recorder: RunRecorder
    pass_runner: PassRunner
    decoder: OutputDecoder
    postprocessing: HostPostprocessing
    label_mapping: LabelMapping
    seed: int
    deliver: str
    is_cropped: bool

    def record_case(self, entry: CaseEntry, host_input: HostInput, host_output: Any) -> None:
        """Sample a case and add it to `recorder`, unless an interrupted run has finished it.

        Args:
            entry: the case.
            host_input: what the evaluator's network received.
            host_output: the evaluator's prediction, after its postprocessing.

        Raises:
            InputError: if the case's file or label is invalid, or its grid does not match the network's input.
        """
        scan, network_grid = self._load_scan(entry, host_input)
        scan = convert_scan_labels(scan, self.label_mapping)
        input_grid = Grid.from_image(scan.image)
        host_mask = self._compute_host_mask(host_output, network_grid, input_grid)
        input_key = ""
        if self.recorder.directory:
            input_key = compute_scan_key(scan, network_grid.affine, host_mask, host_input.logit_samples)
            if self.recorder.load_finished_case(scan.name, input_key):
                return
        image = strip_metadata(host_input.image)
        draw_key = create_draw_key(self.seed, scan)
        accumulator = sample_draws(self.pass_runner, image, host_input.inferer, draw_key, lambda _: self.decoder)
        if self.deliver == "host":
            delivered_mask = host_mask
        else:
            delivered_mask = compute_mask(accumulator.mean, self.decoder, network_grid, input_grid)
        if self.is_cropped:
            full_grid = Grid.from_image(scan.full_image)
            is_inside_image = resample(np.broadcast_to(True, full_grid.shape), full_grid, input_grid)
            delivered_mask = delivered_mask * is_inside_image
            host_mask = host_mask * is_inside_image
        sampler = self.pass_runner.sampler
        prediction = Prediction(
            scan, accumulator, network_grid, delivered_mask, host_mask, sampler.name, sampler.varies_model
        )
        self.recorder.add_case(prediction, input_key)

    def _load_scan(self, entry: CaseEntry, host_input: HostInput) -> tuple[Scan, Grid]:
        """Return the scan on which the case is scored, and the grid of the network's input.

        A label in the batch is scored where the evaluator scores it: on the network's grid, unless it inverts.
        """
        label = host_input.label
        if entry.load is None or (label is not None and not self.postprocessing.has_inversion):
            scan = create_scan_from_tensors(entry.name, host_input.image, label)
            return scan, Grid.from_image(scan.image)
        scan = entry.load()
        network_grid = compute_network_grid(host_input.image, scan)
        if label is not None:
            label_array = convert_label_tensor(entry.name, label)
            input_grid = Grid.from_image(scan.image)
            scan = replace(scan, label=resample_to_input_grid(label_array, network_grid, input_grid, is_inverted=False))
        return scan, network_grid

    def _compute_host_mask(self, host_output: Any, network_grid: Grid, input_grid: Grid) -> np.ndarray:
        """Return the evaluator's own mask, (layer, *spatial), on `input_grid`."""
        spatial_dims = len(input_grid.shape)
        output = strip_metadata(torch.as_tensor(select_logits(host_output, spatial_dims + 1)))
        output = output.reshape(-1, *output.shape[-spatial_dims:])
        if self.postprocessing.is_discrete:
            mask = convert_to_integer_array(output)
        else:
            scores = output[None].float()
            probabilities = scores if self.postprocessing.is_activated else self.decoder.compute_probabilities(scores)
            mask = self.decoder.compute_masks(probabilities)[0]
        return resample_to_input_grid(mask, network_grid, input_grid, self.postprocessing.has_inversion)
