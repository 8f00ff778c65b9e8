"""The pipeline from cases to predictions, in which threads read and write while the network runs."""

import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from nnunetv2.inference.export_prediction import export_prediction_from_logits
from tqdm import tqdm

from sigmadice.data.cases import Case
from sigmadice.errors import InputError
from sigmadice.estimation import create_draw_key
from sigmadice.nnunet.ensemble import FoldEnsemble
from sigmadice.nnunet.model import TrainedModel
from sigmadice.nnunet.preprocessing import PreprocessedCase, preprocess_case
from sigmadice.runs.case_listing import CaseListing, create_case_entry, describe_failure
from sigmadice.sampling.accumulator import Accumulator
from sigmadice.sampling.prediction import Prediction


@dataclass(frozen=True)
class CaseRunner:
    """Preprocesses, predicts and exports cases.

    Attributes:
        model: the trained model.
        seed: seeds the draws.
        previous_stage_directory: the masks of the previous stage, if the model is a cascade.
        reader_count: the number of preprocessing threads. With 0, the calling thread does that work.
        writer_count: the number of export threads, likewise.
        save_probabilities: whether nnU-Net also writes its .npz and .pkl files.
        progress: whether to show a progress bar.

    Raises:
        InputError: if `previous_stage_directory` is missing for a cascade, or given for another model.
    """

    model: TrainedModel
    seed: int = 0
    previous_stage_directory: Path | None = None
    reader_count: int = 3
    writer_count: int = 3
    save_probabilities: bool = False
    progress: bool = True

    def __post_init__(self) -> None:
        stage = self.model.predictor.configuration_manager.previous_stage_name
        if stage and not self.previous_stage_directory:
            raise InputError(f"{self.model.directory}: follows {stage} in a cascade, and needs -prev_stage_predictions")
        if self.previous_stage_directory and not stage:
            raise InputError(f"{self.model.directory}: is no cascade, and takes no -prev_stage_predictions")

    def run_jobs(
        self,
        jobs: Sequence[tuple[Case, FoldEnsemble]],
        mask_directory: Path,
        record_prediction: Callable[[Prediction], Any],
        listing: CaseListing,
    ) -> None:
        """Run cases through the pipeline.

        Args:
            jobs: each case, with the ensemble that predicts it.
            mask_directory: where nnU-Net writes its files.
            record_prediction: called with each result, by one thread at a time.
            listing: a case that raises an exception is added to its `failures`, and the others continue.
        """
        record_lock = threading.Lock()
        torch_thread_count = torch.get_num_threads()

        def read_case(case: Case, ensemble: FoldEnsemble) -> tuple:
            return case, ensemble, preprocess_case(case, self.model, self.previous_stage_directory)

        def predict_case(case: Case, ensemble: FoldEnsemble, preprocessed: PreprocessedCase) -> tuple:
            key = create_draw_key(self.seed, preprocessed.scan)
            logits, draws = ensemble(preprocessed.image, len(preprocessed.grid.shape), key)
            return case, ensemble, preprocessed, logits, draws

        def write_case(
            _: Case, ensemble: FoldEnsemble, preprocessed: PreprocessedCase, logits: torch.Tensor, draws: Accumulator
        ) -> None:
            mask = self._export_mask(preprocessed, logits, mask_directory, torch_thread_count)
            deterministic_mask = mask if ensemble.pass_runner else None
            prediction = Prediction(
                preprocessed.scan,
                draws,
                preprocessed.grid,
                mask,
                deterministic_mask,
                ensemble.sampler_name,
                ensemble.varies_model,
            )
            with record_lock:
                record_prediction(prediction)

        items = tqdm(jobs, desc="Predicting", unit="case", disable=None if self.progress else True)
        preprocessed_items = _run_stage(read_case, items, self.reader_count, listing)
        predicted_items = _run_stage(predict_case, preprocessed_items, 0, listing)
        for _ in _run_stage(write_case, predicted_items, self.writer_count, listing):
            pass

    def _export_mask(
        self, case: PreprocessedCase, logits: torch.Tensor, output_directory: Path, thread_count: int
    ) -> np.ndarray:
        """Let nnU-Net write its files, and return the written mask on the scan's grid, (1, *spatial)."""
        predictor = self.model.predictor
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=output_directory) as staging_directory:
            path_stem = str(Path(staging_directory, case.scan.name))
            export_prediction_from_logits(
                logits.numpy(),
                case.properties,
                predictor.configuration_manager,
                predictor.plans_manager,
                predictor.dataset_json,
                path_stem,
                self.save_probabilities,
                thread_count,
            )
            mask, _ = predictor.plans_manager.image_reader_writer_class().read_seg(path_stem + self.model.file_ending)
            for path in list(Path(staging_directory).iterdir()):
                path.replace(output_directory / path.name)
        return np.ascontiguousarray(case.resample_to_input(mask), np.min_scalar_type(int(mask.max())))


def _run_stage(function: Callable, items: Iterable[tuple], thread_count: int, listing: CaseListing) -> Iterator[tuple]:
    """Lazily apply `function` to each item, which starts with its case. A failure goes to `listing`."""

    def try_function(case: Case, *arguments: Any) -> tuple | None:
        try:
            return function(case, *arguments)
        except Exception as error:
            listing.record_failure(create_case_entry(case), describe_failure(error))
            return None

    return filter(None, _map_with_prefetch(try_function, items, thread_count))


def _map_with_prefetch(function: Callable, items: Iterable[tuple], thread_count: int) -> Iterator:
    """Like `starmap`, with at most `thread_count` items in advance: `Executor.map` would load every image at once."""
    if not thread_count:
        yield from (function(*item) for item in items)
        return
    with ThreadPoolExecutor(thread_count) as pool:
        futures: deque[Future] = deque()
        for item in items:
            futures.append(pool.submit(function, *item))
            if len(futures) > thread_count:
                yield futures.popleft().result()
        yield from (future.result() for future in futures)
