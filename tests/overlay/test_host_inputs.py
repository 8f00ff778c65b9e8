"""The files that reach a host under `cases`, and host networks in an evaluator."""

import numpy as np
import PIL.ExifTags
import PIL.Image
import pytest
import SimpleITK
import torch
from monai import transforms
from monai.data import DataLoader, Dataset
from monai.engines import PrepareBatchExtraInput, SupervisedEvaluator
from torch import nn

from sigmadice.errors import InputError
from sigmadice.handlers import UncertaintyHandler
from sigmadice.handlers.host.loader import HostLoader

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)
LOAD_IMAGE = transforms.LoadImaged("image")
MASK = torch.zeros(1, 16, 16).index_fill(1, torch.arange(4, 9), 1)
THRESHOLD = transforms.AsDiscreted("pred", threshold=0.5)
ARGMAX = transforms.AsDiscreted("pred", argmax=True)


def create_loader(directory, transform=LOAD_IMAGE, batch_size=1):
    return HostLoader(DataLoader(Dataset([], transform), batch_size=batch_size), directory)


@pytest.mark.parametrize("name", ["a.jpg", "a.JPEG", "a.bmp", "a.png", "a.tif"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_raster_image_reaches_the_host_as_from_its_own_list(name, mode, tmp_path):
    PIL.Image.fromarray(PIXELS).convert(mode).save(tmp_path / name)
    transform = transforms.LoadImaged("image", reader="PILReader")
    (batch,) = create_loader(tmp_path, transform)
    assert torch.equal(batch["image"][0], transform({"image": tmp_path / name})["image"])


def test_rgb_raster_image_that_the_host_cannot_read_keeps_its_channel_axis(tmp_path):
    PIL.Image.fromarray(PIXELS).save(tmp_path / "a.tif")
    (batch,) = create_loader(tmp_path)
    np.testing.assert_array_equal(batch["image"][0], PIXELS.swapaxes(0, 1))


def test_volume_that_the_host_cannot_read_is_converted(tmp_path):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(PIXELS.T), tmp_path / "a.mha")
    (batch,) = create_loader(tmp_path)
    np.testing.assert_array_equal(batch["image"][0], PIXELS)


@pytest.mark.parametrize("orientation", [3, 6, 8])
@pytest.mark.parametrize("uses_cases", [False, True])
def test_rotated_raster_image_has_one_orientation_for_the_host_and_the_maps(orientation, uses_cases, tmp_path):
    exif = PIL.Image.Exif()
    exif[PIL.ExifTags.Base.Orientation] = orientation
    PIL.Image.fromarray(PIXELS).save(tmp_path / "a.png", exif=exif)
    dataset = Dataset([{"image": str(tmp_path / "a.png")}], LOAD_IMAGE)
    loader = HostLoader(DataLoader(dataset), tmp_path if uses_cases else None)
    (batch,) = loader
    np.testing.assert_array_equal(batch["image"][0].movedim(-1, 0), loader.listing.entries[0].load().image.array)


def test_damaged_file_and_different_size_fail_no_other_case(tmp_path):
    PIL.Image.fromarray(PIXELS).save(tmp_path / "a.jpg")
    (tmp_path / "b.jpg").write_bytes(b"damaged")
    PIL.Image.fromarray(PIXELS[:8]).save(tmp_path / "c.jpg")
    loader = create_loader(tmp_path, batch_size=3)
    assert [entry.name for _ in loader for entry in loader.current_entries] == ["a", "c"]
    assert [failure["case"] for failure in loader.listing.failures] == ["b"]


class RescalingDataset(Dataset):
    def _transform(self, index):
        item = super()._transform(index)
        return item | {"image": item["image"] / 2}


class RescalingLoader(DataLoader):
    def __iter__(self):
        return (batch | {"image": batch["image"] / 2} for batch in super().__iter__())


@pytest.mark.parametrize(
    "loader",
    [
        DataLoader(RescalingDataset([], LOAD_IMAGE)),
        DataLoader(Dataset(Dataset([], LOAD_IMAGE), transforms.Identityd("image"))),
        RescalingLoader(Dataset([], LOAD_IMAGE)),
    ],
)
def test_cases_is_refused_if_it_would_bypass_preprocessing(loader, tmp_path):
    PIL.Image.fromarray(PIXELS).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="--cases"):
        HostLoader(loader, tmp_path)


@pytest.mark.parametrize(
    "loader", [DataLoader(RescalingDataset([{"image": MASK}])), RescalingLoader(Dataset([{"image": MASK}]))]
)
def test_own_file_list_keeps_preprocessing_of_a_subclass(loader):
    (batch,) = HostLoader(loader)
    assert torch.equal(batch["image"][0], MASK / 2)


class ThresholdNetwork(nn.Module):
    """Segments the values above 0.5, and returns `convert_output` of its two channels of logits."""

    def __init__(self, convert_output):
        super().__init__()
        self.dropout = nn.Dropout(0.2)
        self.convert_output = convert_output

    def forward(self, images, *args, **kwargs):
        logits = self.dropout((images - 0.5).repeat(1, 16, 1, 1)).mean(1, keepdim=True)
        return self.convert_output(3 * torch.cat([-logits, logits], 1), *args, **kwargs)


def run_evaluator(convert_output, steps, **settings):
    items = [
        {"image": MASK * gain, "label": MASK, "sign": torch.tensor(sign)} for gain, sign in ((1, 1.0), (0.9, -1.0))
    ]
    postprocessing = transforms.Compose(steps) if steps else None
    handler = UncertaintyHandler(postprocessing=postprocessing, passes=4)
    loader = DataLoader(items, batch_size=2)
    network = ThresholdNetwork(convert_output)
    SupervisedEvaluator("cpu", loader, network, postprocessing=postprocessing, val_handlers=[handler], **settings).run()
    return handler.results


@pytest.mark.parametrize(
    ("convert_output", "steps"),
    [
        (lambda logits: logits.softmax(1), []),
        (lambda logits: logits.softmax(1), [transforms.Activationsd("pred", softmax=True), ARGMAX]),
        (lambda logits: logits.log_softmax(1), [transforms.Activationsd("pred", other=torch.exp), ARGMAX]),
        (lambda logits: logits.softmax(1)[:, 1:], []),
        (lambda logits: logits.softmax(1)[:, 1:], [THRESHOLD]),
        (lambda logits: (logits, None), []),
        (lambda logits: {"out": logits, "aux": -logits}, []),
        (lambda logits: (-logits, logits), [transforms.Lambdad("pred", lambda outputs: outputs[1]), ARGMAX]),
    ],
)
def test_evaluator_gives_the_results_of_plain_logits(convert_output, steps):
    columns = ["volume", "dice", "agreement", "confidence", "epistemic", "entropy"]
    expected = run_evaluator(lambda logits: logits, [ARGMAX])
    assert expected["volume"].tolist() == [80, 80]
    np.testing.assert_allclose(run_evaluator(convert_output, steps)[columns], expected[columns], rtol=1e-3)


def test_threshold_of_a_second_activation_is_refused():
    with pytest.raises(InputError, match="second activation"):
        run_evaluator(
            lambda logits: logits[:, 1:].sigmoid(), [transforms.Activationsd("pred", sigmoid=True), THRESHOLD]
        )


def test_evaluator_passes_each_case_its_extra_input():
    prepare_batch = PrepareBatchExtraInput({"sign": "sign"})
    results = run_evaluator(lambda logits, sign: logits * sign.view(-1, 1, 1, 1), [ARGMAX], prepare_batch=prepare_batch)
    assert results["volume"].tolist() == [80, 176]
    assert results["agreement_delivered"].tolist() == [1, 1]
