"""The handler that adds uncertainty to a MONAI evaluator."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from ignite.engine import Events
from monai.engines import SupervisedEvaluator
from monai.engines.utils import IterationEvents
from monai.utils import ensure_tuple
from torch import distributed
from tqdm import tqdm

from sigmadice.bundle.error_reporting import exit_if_config_runs
from sigmadice.bundle.unlearnt_classes import read_unlearnt_classes
from sigmadice.errors import InputError, describe_root_cause
from sigmadice.handlers.arguments import check_arguments, convert_recorder_arguments, convert_settings
from sigmadice.handlers.case_sampler import CaseSampler
from sigmadice.handlers.distributed import gather_cases, open_recorder
from sigmadice.handlers.host.batch import HostInput, capture_host_inputs
from sigmadice.handlers.host.labels import match_labels
from sigmadice.handlers.host.loader import HostLoader
from sigmadice.handlers.host.postprocessing import HostPostprocessing, select_classes
from sigmadice.handlers.metrics import compute_run_metrics
from sigmadice.handlers.recovery import list_error_loggers, skip_failed_batches
from sigmadice.runs.case_listing import CaseBatchLoader, describe_failure
from sigmadice.runs.fingerprint import compute_fingerprint
from sigmadice.runs.recorder import RunRecorder, raise_case_failures
from sigmadice.sampling.checkpoints import compute_weights_digest, load_weights
from sigmadice.sampling.copying import copy_network
from sigmadice.sampling.decoder import OutputDecoder
from sigmadice.sampling.outputs import select_logits
from sigmadice.sampling.passes import PassRunner
from sigmadice.sampling.sampler import Sampler
from sigmadice.sampling.sampler_selection import create_pass_runner
from sigmadice.tensors import get_affine, strip_metadata

logger = logging.getLogger(__name__)


class UncertaintyHandler:
    """Samples each case after a `SupervisedEvaluator` has finished with it, and changes none of its outputs.

    After the run, the engine's metrics hold the means that `compute_run_metrics` lists.

    Args:
        output_dir: the run directory. If None, nothing is written.
        postprocessing: the evaluator's own, so that every pass gets the same discrete steps.
        sampler: the source of randomness, such as "dropout" or "ensemble+tta". "auto" chooses by the network.
        passes: the number of stochastic passes for each case.
        seed: the seed of the draws.
        checkpoints: the weights files of an ensemble's members. A relative path may start at `bundle_root`.
        activation: "softmax", "sigmoid" or "none". By default it is read from `postprocessing` or the network.
        channel_names: a name for each output channel.
        labels: each class's value or values in a label, by class name.
        classes: the classes to report, by name or number. By default all.
        cases: a data set that replaces the evaluator's own file list.
        structures: the contours in `cases` to use as labels.
        deliver: "host" to report the evaluator's own mask, or "mean" for the thresholded mean of the passes.
        bundle_root: where to look for a calibration, and for a record of classes that were not learnt.
        crop: the side, in voxels, of the window around a given lesion location, if the model was trained on those.
        fast: whether to use the approximations of the fast mode.
        progress: whether to show a progress bar.
        recorder_arguments: `expected`, `acceptable`, `tolerance`, `maps`, `previews`, `report`, `declared` and
            `has_images`; see `RunRecorder`.

    Attributes:
        results: after the run, results.csv.

    Raises:
        InputError: for an invalid argument; and from the evaluator's `run`, after it has ended, if a case failed.
    """

    def __init__(
        self,
        output_dir: str | Path | None = None,
        postprocessing: Callable | None = None,
        sampler: Sampler | str | Sequence[str] = "auto",
        passes: int = 20,
        seed: int = 0,
        checkpoints: Sequence[str] = (),
        activation: str | None = None,
        channel_names: Sequence[str] = (),
        labels: Mapping[str, int | Sequence[int]] | None = None,
        classes: Sequence[str] = (),
        cases: str | None = None,
        structures: Sequence[str] = (),
        deliver: str = "host",
        bundle_root: str | Path | None = None,
        crop: int | None = None,
        fast: bool = False,
        progress: bool = False,
        **recorder_arguments: Any,
    ) -> None:
        with exit_if_config_runs():
            check_arguments(deliver, sampler, postprocessing, channel_names, labels)
            settings = convert_settings(
                passes=passes,
                seed=seed,
                checkpoints=[str(path) for path in ensure_tuple(checkpoints)],
                activation=activation,
                classes=classes,
                structures=structures,
                fast=fast,
                progress=progress,
            )
            self.recorder_arguments = convert_recorder_arguments(recorder_arguments)
            self._host_postprocessing = HostPostprocessing(postprocessing, activation)
        self.output_dir = Path(output_dir) if output_dir else None
        self.postprocessing = postprocessing
        self.sampler = sampler
        self.pass_count = settings["passes"]
        self.seed = settings["seed"]
        self.checkpoints = settings["checkpoints"]
        self.channel_names = channel_names
        self.labels = labels or {}
        self.classes = settings["classes"]
        self.cases = cases
        self.structures = settings["structures"]
        self.deliver = deliver
        self.bundle_root = Path(bundle_root) if bundle_root else None
        self.crop = crop
        self.fast = settings["fast"]
        self.progress = settings["progress"]
        self.results = pd.DataFrame()
        self._case_sampler: CaseSampler | None = None

    @exit_if_config_runs()
    def attach(self, engine: SupervisedEvaluator) -> None:
        """Add the event handlers, and wrap the evaluator's data loader and `run`.

        Args:
            engine: the evaluator.

        Raises:
            InputError: if `engine` is no `SupervisedEvaluator`, or its cases cannot be listed.
        """
        if not isinstance(engine, SupervisedEvaluator):
            raise InputError(f"uncertainty needs a SupervisedEvaluator, not {type(engine).__name__}")
        if not isinstance(engine.data_loader, CaseBatchLoader):
            engine.data_loader = HostLoader(
                engine.data_loader,
                Path(self.cases) if self.cases else None,
                self.structures,
                list(self.classes or self.labels or self.channel_names),
            )
        self._loader: CaseBatchLoader = engine.data_loader
        self._initial_failures = list(self._loader.listing.failures)
        engine.state.epoch_length = None
        engine.add_event_handler(IterationEvents.FORWARD_COMPLETED, self._capture_batch)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._sample_batch)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._finish_run)
        skip_failed_batches(
            engine, self._loader, lambda: self._case_sampler is not None or distributed.is_initialized()
        )
        # No event is certain to end a run: an earlier handler of EXCEPTION_RAISED, such as StatsHandler, raises again.
        engine.run = partial(self._run_engine, engine, engine.run)  # type: ignore[method-assign]

    def _run_engine(self, engine: SupervisedEvaluator, run: Callable, *args: Any, **kwargs: Any) -> Any:
        """Hold the run directory's lock for the whole of `run`, and then raise an error for the failed cases."""
        listing = self._loader.listing
        listing.failures = list(self._initial_failures)
        self._case_sampler = None
        self._is_finishing = False
        self._recorder = RunRecorder(self.output_dir, self.bundle_root, **self.recorder_arguments)
        with exit_if_config_runs(list_error_loggers(engine)), self._recorder:
            input_files = [Path(entry.file) for entry in listing.entries if entry.file]
            open_recorder(self._recorder, [entry.name for entry in listing.entries], input_files)
            self._progress_bar = tqdm(
                total=len(listing.entries) or None,
                desc="Sampling",
                unit="case",
                disable=not self.progress,
                mininterval=1,
            )
            with self._progress_bar:
                try:
                    state = run(*args, **kwargs)
                except Exception as error:
                    self._save_partial_results(error)
                    raise
            raise_case_failures(listing)
        return state

    def _capture_batch(self, engine: SupervisedEvaluator) -> None:
        self._host_inputs = capture_host_inputs(engine, self._host_postprocessing, use_batch_labels=not self.cases)

    def _sample_batch(self, engine: SupervisedEvaluator) -> None:
        output: Any = engine.state.output
        if isinstance(output, list):  # The evaluator has decollated the batch.
            host_outputs = [item["pred"] for item in output]
        else:
            host_outputs = list(select_logits(output["pred"]))
        entries = self._loader.current_entries
        if len(host_outputs) != len(entries):
            raise InputError(
                "the preprocessing makes several inputs of one image: "
                f"a batch of {len(entries)} case(s) has {len(host_outputs)} predictions"
            )
        device = self._host_inputs[0].image.device
        autocast_settings: dict[str, Any] = {"enabled": engine.amp and device.type == "cuda"} | engine.amp_kwargs
        with (
            torch.no_grad(),
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            torch.autocast("cuda", **autocast_settings),
        ):
            if self._case_sampler is None:
                self._case_sampler = self._create_case_sampler(engine, self._host_inputs[0])
            for index, entry in enumerate(entries):
                try:
                    self._case_sampler.record_case(entry, self._host_inputs[index], host_outputs[index])
                except Exception as error:
                    logger.debug("The case at index %d of the batch failed.", index, exc_info=True)
                    self._loader.listing.record_failure(entry, describe_failure(error))
                self._progress_bar.update()

    def _create_case_sampler(self, engine: SupervisedEvaluator, first_input: HostInput) -> CaseSampler:
        """Choose the sampler and the classes, and start the recorder. This needs loaded weights and an example."""
        image = first_input.image
        members = [load_weights(copy_network(engine.network), self._find_checkpoint(path)) for path in self.checkpoints]
        pass_runner = create_pass_runner(
            members or [engine.network],
            self.sampler,
            self.pass_count,
            strip_metadata(image),
            first_input.inferer,
            self.fast,
        )
        full_decoder = self._host_postprocessing.create_decoder(
            first_input.channel_count,
            get_affine(image),
            image.ndim - 1,
            self.channel_names,
            self.labels,
            pass_runner.network_activation,
        )
        decoder = select_classes(full_decoder, self.classes)
        label_mapping = match_labels(full_decoder, decoder, first_input.channel_count, self._loader.listing)
        self._progress_bar.set_description(f"Sampling ({pass_runner.sampler.name})")
        self._start_recorder(engine, pass_runner, decoder, compute_weights_digest([engine.network, *members]))
        return CaseSampler(
            recorder=self._recorder,
            pass_runner=pass_runner,
            decoder=decoder,
            postprocessing=self._host_postprocessing,
            label_mapping=label_mapping,
            seed=self.seed,
            deliver=self.deliver,
            is_cropped=bool(self.crop),
        )

    def _find_checkpoint(self, path: str) -> Path:
        """A relative path starts at `bundle_root` if the file is there."""
        bundle_path = (self.bundle_root or Path()) / path
        return bundle_path if bundle_path.is_file() else Path(path)

    def _start_recorder(
        self, engine: SupervisedEvaluator, pass_runner: PassRunner, decoder: OutputDecoder, weights_digest: str
    ) -> None:
        fingerprint = None
        if self.output_dir or self.bundle_root:
            fingerprint = compute_fingerprint(engine, self.postprocessing, decoder, self.deliver)
        unlearnt_classes = read_unlearnt_classes(self.bundle_root) if self.bundle_root else []
        unlearnt_channels = {unlearnt_class.channel for unlearnt_class in unlearnt_classes}
        self._recorder.start_run(
            [output_class.name for output_class in decoder.classes],
            weights=weights_digest,
            sampler=pass_runner.get_identity(decoder),
            passes=pass_runner.pass_count,
            seed=self.seed,
            crop=self.crop,
            fingerprint=fingerprint,
            unlearnt_classes=[
                output_class.name for output_class in decoder.classes if output_class.channel in unlearnt_channels
            ],
            largest_component_classes=[
                output_class.name
                for output_class in decoder.classes
                if output_class in decoder.largest_component_classes
            ],
        )
        if self.output_dir:
            label_values = [output_class.label_values for output_class in decoder.classes]
            precision = (self._host_inputs[0].image.device.type, engine.amp, engine.amp_kwargs)
            settings_key = self._recorder.compute_settings_key(pass_runner.sampler, label_values, precision)
            input_keys = dict.fromkeys(entry.name for entry in self._loader.listing.entries)
            self._recorder.enable_resuming(settings_key, input_keys or None)

    def _finish_run(self, engine: SupervisedEvaluator) -> None:
        self._is_finishing = True
        self._progress_bar.close()
        is_writer = gather_cases(self._recorder, self._loader.listing)
        self.results = self._recorder.finish_run(self._loader.listing, is_writer)
        engine.state.metrics.update(compute_run_metrics(self.results))

    def _save_partial_results(self, error: Exception) -> None:
        """Keep the finished cases when another handler of the evaluator raises."""
        if self._recorder.cases and not self._is_finishing and not distributed.is_initialized():
            for entry in self._loader.current_entries:
                self._loader.listing.record_failure(entry, f"stopped the run: {describe_root_cause(error)}")
            self._recorder.finish_run(self._loader.listing)
