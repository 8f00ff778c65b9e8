"""Predicting with some folds of a model: nnU-Net's own logits, and the draws from which uncertainty is measured."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from sigmadice.errors import InputError
from sigmadice.nnunet.model import TrainedModel
from sigmadice.sampling.accumulator import Accumulator
from sigmadice.sampling.checkpoints import compute_weights_digest
from sigmadice.sampling.diffusion_output import DiffusionOutput
from sigmadice.sampling.dropout import has_dropout
from sigmadice.sampling.forward import DrawKey
from sigmadice.sampling.passes import PassRunner
from sigmadice.sampling.sampler import Sampler
from sigmadice.sampling.self_sampling import SelfSampling


class FoldEnsemble:
    """Folds of a model, with a sampler.

    Args:
        model: the trained model.
        folds: the names of the folds to use.
        sampler: "auto", "folds", or a name for `Sampler.from_name`. With "folds", a pass is one fold under one
            mirroring, which nnU-Net computes anyway.
        passes: the number of additional passes, divided among the folds, for any sampler but "folds".

    Attributes:
        sampler_option: `sampler`, with "auto" resolved.
        sampler_name: the name in the tables, such as "ensemble+mirror".
        pass_count: the number of passes for each case.
        varies_model: whether the passes differ in their weights, so that epistemic uncertainty is defined.
        pass_runner: runs the additional passes. None for "folds".

    Raises:
        InputError: if the sampler has no source of variation in these folds.
    """

    def __init__(self, model: TrainedModel, folds: Sequence[str], sampler: str, passes: int) -> None:
        self.model = model
        self.folds = list(folds)
        self.pass_runner: PassRunner | None = None
        is_ensemble = len(folds) > 1
        mirroring_count = len(model.predictor.mirrorings)
        self.sampler_option = self._choose_sampler(len(folds) * mirroring_count) if sampler == "auto" else sampler
        if self.sampler_option == "folds":
            sources = {"ensemble": is_ensemble, "mirror": mirroring_count > 1}
            if not any(sources.values()):
                raise InputError("one fold without mirroring shows no uncertainty; use --sampler tta")
            self.sampler_name = "+".join(name for name, is_used in sources.items() if is_used)
            self.pass_count = len(folds) * mirroring_count
            self.varies_model = is_ensemble
        else:
            pass_sampler = replace(Sampler.from_name(self.sampler_option), ensemble=is_ensemble)
            self.pass_runner = PassRunner([model.networks[fold] for fold in folds], pass_sampler, passes)
            self.sampler_name = pass_sampler.name
            self.pass_count = self.pass_runner.pass_count
            self.varies_model = pass_sampler.varies_model

    def _choose_sampler(self, fold_pass_count: int) -> str:
        network = self.model.networks[self.folds[0]]
        if isinstance(network, SelfSampling):
            return "sde"
        if has_dropout(network):
            return "dropout"
        return "folds" if fold_pass_count > 1 else "tta"

    @property
    def identity(self) -> dict[str, Any]:
        """The `weights`, `sampler` and `passes` to which a calibration is bound. The folds' order has no effect."""
        networks = [self.model.networks[fold] for fold in sorted(self.folds)]
        return {"weights": compute_weights_digest(networks), "sampler": self.sampler_name, "passes": self.pass_count}

    def describe_run(self, seed: int) -> dict[str, Any]:
        """Describe a run of this ensemble.

        Args:
            seed: the run's seed.

        Returns:
            The entries of run.json.
        """
        predictor = self.model.predictor
        return {
            **self.identity,
            "fingerprint": self.model.fingerprint,
            "seed": seed,
            "folds": self.folds,
            "checkpoint": self.model.checkpoint,
            "step_size": predictor.tile_step_size,
            "mirroring": predictor.use_mirroring,
            "crop": predictor.dataset_json.get("sigmadice", {}).get("crop"),
        }

    def __call__(self, image: torch.Tensor, spatial_dims: int, key: DrawKey) -> tuple[torch.Tensor, Accumulator]:
        """Predict one case.

        Args:
            image: the preprocessed image, (channel, z, y, x).
            spatial_dims: 2 or 3. If 2, z has one slice, and is dropped from the draws.
            key: seeds the draws.

        Returns:
            nnU-Net's logits of (class, z, y, x), and the accumulated draws.
        """
        predictor = self.model.predictor
        accumulator = Accumulator(self.model.decoder)

        def add_draws(*tensors: torch.Tensor) -> None:
            accumulator.add(*(tensor if spatial_dims == 3 else tensor[..., 0, :, :] for tensor in tensors))

        predictor.list_of_parameters = [self.model.weights[fold] for fold in self.folds]
        predictor.on_fold = None if self.pass_runner else lambda fold_logits: add_draws(fold_logits[:, None])
        logits = predictor.predict_logits_from_preprocessed_data(image)
        if self.pass_runner:
            image = image.to(predictor.device if predictor.perform_everything_on_device else "cpu")
            with torch.no_grad(), torch.autocast("cuda", enabled=predictor.device.type == "cuda"):
                # Augmentation acts in the plane of the first two axes, and nnU-Net puts the slices first.
                for draws in self.pass_runner(image.movedim(1, -1), self._infer_slices_last, key):
                    tensors = draws if isinstance(draws, DiffusionOutput) else [draws]
                    add_draws(*(tensor.movedim(-1, -3) for tensor in tensors))
        return logits, accumulator

    def _infer_slices_last(self, images: torch.Tensor, network: Callable) -> torch.Tensor:
        """The predictor's sliding windows for `images` of (1, channel, y, x, z)."""
        return self.model.predictor.infer_sliding_windows(images.movedim(-1, 2), network).movedim(2, -1)
