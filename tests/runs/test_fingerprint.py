"""What changes the fingerprint of a pipeline, and what does not."""

import json
import sys
import types

import pytest
import torch
from monai import transforms
from monai.bundle import ConfigParser
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedEvaluator
from monai.inferers import SlidingWindowInferer

from sigmadice.review.matching import find_differences
from sigmadice.runs.fingerprint import compute_fingerprint, describe_transforms
from sigmadice.sampling.decoder import OutputDecoder


class Windowd(transforms.MapTransform):
    def __init__(self, window, reference_path=None, patient="Jane Doe"):
        super().__init__("image")
        self._window = window
        self.reference_path = reference_path
        self.patient = patient
        self.shapes = []

    def __call__(self, data):
        self.shapes.append(data["image"].shape)
        return data | {"image": data["image"].clip(*self._window)}


class CachingNetwork(torch.nn.Sequential):
    def __init__(self, rate=0.1, activation=torch.nn.ReLU, temperature=1.0):
        torch.manual_seed(0)
        super().__init__(torch.nn.Conv2d(1, 2, 1), activation(), torch.nn.Dropout(rate), torch.nn.Conv2d(2, 1, 1))
        self.scale = 1 / temperature
        self.call_count = 0

    def forward(self, images):
        self.call_count += 1
        self.last_output = super().forward(images) * self.scale
        return self.last_output


def build_fingerprint(
    keys=("image",),
    mode="bilinear",
    pixdim=(1, 1),
    extra_steps=(),
    network=None,
    inferer=None,
    threshold=0.5,
    extra_postprocessing=(),
    deliver="host",
    activation="sigmoid",
    has_handler_postprocessing=True,
    create_dataset=lambda transform: Dataset([{}], transform),
    loader_settings=None,
):
    preprocessing = transforms.Compose(
        [transforms.LoadImaged(keys), transforms.Spacingd(keys, pixdim, mode=mode), *extra_steps]
    )
    postprocessing = transforms.Compose(
        [
            transforms.Invertd("pred", preprocessing, "image"),
            transforms.AsDiscreted("pred", threshold=threshold),
            *extra_postprocessing,
        ]
    )
    engine = SupervisedEvaluator(
        "cpu",
        DataLoader(create_dataset(preprocessing), **loader_settings or {}),
        network or CachingNetwork(),
        inferer=SlidingWindowInferer(**{"roi_size": (8, 8)} | (inferer or {})),
        postprocessing=postprocessing,
    )
    decoder = OutputDecoder.from_channel_count(1, activation)
    return compute_fingerprint(engine, postprocessing if has_handler_postprocessing else None, decoder, deliver)


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"pixdim": (1, 2)}, "pixdim was [1, 1] and is [1, 2]"),
        ({"mode": "nearest"}, "mode was bilinear and is nearest"),
        ({"extra_steps": [transforms.NormalizeIntensityd("image")]}, "NormalizeIntensityd"),
        ({"extra_steps": [transforms.EnsureTyped("image", dtype=torch.uint8)]}, "EnsureTyped"),
        ({"inferer": {"overlap": 0.5}}, "inferer.overlap"),
        ({"inferer": {"roi_size": (8, 16)}}, "inferer.roi_size"),
        ({"threshold": 0.9}, "threshold was 0.5 and is 0.9"),
        ({"extra_postprocessing": [transforms.KeepLargestConnectedComponentd("pred")]}, "KeepLargest"),
        ({"deliver": "mean"}, "deliver"),
        ({"activation": "none"}, "activation"),
        ({"network": CachingNetwork(rate=0.3)}, "network.Dropout.p"),
        ({"network": CachingNetwork(activation=torch.nn.Tanh)}, "network.layers"),
        ({"network": CachingNetwork(temperature=2.0)}, "network.CachingNetwork.scale"),
    ],
)
def test_changed_setting_is_named(changes, name):
    assert name in "; ".join(find_differences(build_fingerprint(), build_fingerprint(**changes)))


@pytest.mark.parametrize(
    "changes",
    [
        {"keys": ("label", "image"), "mode": ("nearest", "bilinear")},
        {"pixdim": [1.0, 1.0]},
        {"extra_steps": [transforms.EnsureTyped("image", device="cpu"), transforms.AsDiscreted("label", to_onehot=2)]},
        {"extra_postprocessing": [transforms.SaveImaged("pred", output_dir="/data/output")]},
        {"inferer": {"sw_batch_size": 7, "device": "cpu", "progress": True, "cache_roi_weight_map": True}},
        {"network": torch.nn.DataParallel(CachingNetwork())},
    ],
)
def test_irrelevant_setting_changes_nothing(changes):
    assert build_fingerprint(**changes) == build_fingerprint()


def test_forward_pass_changes_nothing():
    network = CachingNetwork()
    network(torch.zeros(1, 1, 4, 4))
    assert build_fingerprint(network=network.eval()) == build_fingerprint()
    step = Windowd((0, 200))
    step({"image": torch.zeros(1, 4, 4)})
    assert build_fingerprint(extra_steps=[step]) == build_fingerprint(extra_steps=[Windowd((0, 200))])


def test_postprocessing_that_only_the_evaluator_has_is_covered():
    first = build_fingerprint(threshold=0.5, has_handler_postprocessing=False)
    second = build_fingerprint(threshold=0.9, has_handler_postprocessing=False)
    assert "threshold was 0.5 and is 0.9" in find_differences(first, second)[0]


def test_attribute_from_a_library_release_is_no_difference():
    step = transforms.NormalizeIntensityd("image")
    before = build_fingerprint(extra_steps=[step])
    step.normalizer.new_option = False
    assert find_differences(before, build_fingerprint(extra_steps=[step])) == []


def test_custom_transform_is_covered_without_paths_or_text(tmp_path):
    for name, content in (("first", "atlas"), ("moved", "atlas"), ("edited", "other")):
        (tmp_path / name).write_text(content)
    first, moved, edited = (
        build_fingerprint(extra_steps=[Windowd((0, 200), str(tmp_path / name))])
        for name in ("first", "moved", "edited")
    )
    assert first == moved != edited
    assert find_differences(first, build_fingerprint(extra_steps=[Windowd((0, 300))]))
    assert "Jane" not in json.dumps(first) and "/" not in json.dumps(first)


def test_config_lambda_is_covered_with_its_references():
    def describe_lambda(expression="$lambda x: x / @scale", **settings):
        step = {"_target_": "Lambdad", "keys": "image", "func": expression}
        parser = ConfigParser({"scale": 2, "limit": 1, "step": step} | settings)
        parser.get_parsed_content("limit")
        return dict(describe_transforms("preprocessing", parser.get_parsed_content("step")))

    assert describe_lambda(limit=5) == describe_lambda()
    assert find_differences(describe_lambda(), describe_lambda(scale=3))
    assert find_differences(describe_lambda(), describe_lambda("$lambda x: x * @scale"))


class TextWindowd(transforms.MapTransform):
    def __init__(self, window):
        super().__init__("image")
        self.window = window

    def __call__(self, data):
        return data | {"image": data["image"] / int(self.window.split("/")[0])}


class BufferScaler(torch.nn.Module):
    def __init__(self, value):
        super().__init__()
        self.register_buffer("std", torch.tensor(value))

    def forward(self, data):
        return data | {"image": data["image"] / self.std}


class ListScaler(torch.nn.Module):
    def __init__(self, value):
        super().__init__()
        self.bounds = [0, value]

    def forward(self, data):
        return data | {"image": data["image"] / self.bounds[1]}


class HelperConfiguredd(transforms.MapTransform):
    def __init__(self, value):
        super().__init__("image")
        self._configure(value)

    def _configure(self, value):
        self.divisor = value

    def __call__(self, data):
        return data | {"image": data["image"] / self.divisor}


class ShiftingNetwork(CachingNetwork):
    def __init__(self, buffer_value=0.0, tensor_value=0.0, option_value=0.0):
        super().__init__()
        self.register_buffer("mean", torch.tensor(buffer_value), persistent=False)
        self.offset = torch.tensor(tensor_value)
        self.options = types.SimpleNamespace(shift=option_value)

    def forward(self, images):
        self.offset = self.offset.to(images.device)
        return super().forward(images - self.mean - self.offset - self.options.shift)


class ScalingDataset(Dataset):
    def __init__(self, transform, divisor=200, case_count=1, table_path="labelled.csv"):
        super().__init__([{}] * case_count, transform)
        self.divisor = divisor
        self.case_count = case_count
        self.case_ids = [f"case{index}" for index in range(case_count)]
        self.table_path = table_path

    def __len__(self):
        return self.case_count

    def _transform(self, index):
        item = super()._transform(index % self.case_count)
        return item | {"image": item["image"] / self.divisor, "id": (self.table_path, self.case_ids[index])}


def create_hooked_network(divisor):
    network = CachingNetwork()
    network.register_forward_pre_hook(lambda _, inputs: (inputs[0] / divisor,))
    return network


SETTINGS_BY_LOCATION = {
    "string with a slash": lambda value: {"extra_steps": [TextWindowd(f"{value}/100")]},
    "buffer of a transform": lambda value: {"extra_steps": [BufferScaler(value)]},
    "list of a module": lambda value: {"extra_steps": [ListScaler(value)]},
    "helper of a constructor": lambda value: {"extra_steps": [HelperConfiguredd(value)]},
    "non-persistent buffer": lambda value: {"network": ShiftingNetwork(buffer_value=value)},
    "tensor attribute": lambda value: {"network": ShiftingNetwork(tensor_value=value)},
    "options object": lambda value: {"network": ShiftingNetwork(option_value=value)},
    "forward hook": lambda value: {"network": create_hooked_network(value)},
    "collate function": lambda value: {"loader_settings": {"collate_fn": lambda items: items[0]["image"] / value}},
    "data set": lambda value: {"create_dataset": lambda transform: ScalingDataset(transform, value)},
}


@pytest.mark.parametrize("location", SETTINGS_BY_LOCATION)
def test_setting_in_user_code_is_covered(location):
    create_settings = SETTINGS_BY_LOCATION[location]
    expected = build_fingerprint(**create_settings(200))
    assert build_fingerprint(**create_settings(200)) == expected
    assert find_differences(expected, build_fingerprint(**create_settings(300)))
    assert find_differences(build_fingerprint(), expected)


@pytest.mark.parametrize("expression", ["constants.WINDOW", "constants.Defaults.WINDOW", "constants.get_window()"])
def test_constant_in_another_module_is_covered(expression, monkeypatch):
    def build(window):
        constants = types.ModuleType("constants")
        source = f"WINDOW = {window}\nclass Defaults: WINDOW = {window}\ndef get_window(): return WINDOW"
        exec(source, vars(constants))
        monkeypatch.setitem(sys.modules, "constants", constants)
        namespace = {"__name__": "steps"}
        exec(f"import constants\nclass Scale:\n def __call__(self, image): return image / {expression}", namespace)
        return build_fingerprint(extra_steps=[namespace["Scale"]()])

    assert build(200) == build(200)
    assert find_differences(build(200), build(300))


def test_case_list_of_a_custom_data_set_changes_nothing():
    labelled = build_fingerprint(create_dataset=lambda transform: ScalingDataset(transform, 200, 22))
    unlabelled = build_fingerprint(create_dataset=lambda transform: ScalingDataset(transform, 200, 3, "new.csv"))
    assert labelled == unlabelled


class PeakEstimator:
    def fit(self, image):
        self.peak = float(image.max())


class PeakScalerd(transforms.MapTransform):
    def __init__(self):
        super().__init__("image")
        self.estimator = PeakEstimator()
        self.peak_by_index = {}

    def _fit(self, image):
        self.estimator.fit(image)
        self.peak = self.estimator.peak
        self.peak_by_index[len(self.peak_by_index)] = self.peak

    def __call__(self, data):
        self._fit(data["image"])
        return data | {"image": data["image"] / self.peak}


def test_state_that_a_helper_method_stores_changes_nothing():
    step = PeakScalerd()
    expected = build_fingerprint(extra_steps=[step])
    step({"image": torch.full((1, 4, 4), 202.0)})
    assert build_fingerprint(extra_steps=[step]) == expected


def test_activations_that_a_hook_stores_change_nothing():
    activations = {}

    def store_activation(module, inputs, output):
        activations["first"] = output
        module.shapes.append(output.shape)

    network = ShiftingNetwork()
    network.shapes = []
    network.register_forward_hook(store_activation)
    expected = build_fingerprint(network=network)
    network(torch.ones(1, 1, 4, 4))
    assert build_fingerprint(network=network) == expected


def test_lazy_resampling_and_its_overrides_are_covered():
    steps = [transforms.Spacingd("image", 2), transforms.Zoomd("image", 1.5)]
    settings = [{}, {"lazy": True}, {"lazy": True, "overrides": {"image": {"mode": "nearest"}}}]
    plain, lazy, nearest = (
        dict(describe_transforms("preprocessing", [transforms.Compose(steps, **setting)])) for setting in settings
    )
    assert find_differences(plain, lazy)
    assert find_differences(lazy, nearest)
