"""Fixtures that write DICOM input with pydicom alone, and that run external DICOM programs."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np
import pytest
from pydicom import Dataset, FileMetaDataset, uid

from sigmadice.data.layouts import read_dataset
from sigmadice.data.loading import load_image
from sigmadice.dicom.write.outputs import write_dicom_outputs

NO_PROXY_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
DEFAULT_AXES = np.diag([0.7, 1.1, 3])
ORIGIN = np.array([-30.0, 12.5, 100])
# ROI numbers differ from list indices, so that a reader cannot confuse them.
FIRST_ROI_NUMBER = 5


def create_item(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def create_instance(sop_class, patient="007", **attributes):
    dataset = create_item(
        SpecificCharacterSet="ISO_IR 100",
        SOPClassUID=sop_class,
        SOPInstanceUID=uid.generate_uid(),
        SeriesInstanceUID=uid.generate_uid(),
        StudyInstanceUID=uid.generate_uid(entropy_srcs=[patient]),
        PatientID=patient,
        PatientName="Müller",
        PatientBirthDate="19500102",
    )
    dataset.update(attributes)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return dataset


def save_dataset(dataset, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def round_decimals(values):
    """Return a flat list of numbers that fit DICOM's 16-character decimal strings."""
    return [round(float(value), 8) for value in np.ravel(values)]


@dataclass
class WrittenSeries:
    """The slices of a series, by z. Voxel v = (x, y, z) is at `axes` @ v + `origin`, in LPS mm."""

    datasets: list
    paths: list
    axes: np.ndarray
    origin: np.ndarray

    def write_rtstruct(self, path, contours_by_name, frame_of_reference_uid=None):
        """Write an RTSTRUCT without references to the images. Each contour is (n, 3) in voxel coordinates."""
        first_slice = self.datasets[0]
        dataset = create_instance(uid.RTStructureSetStorage, first_slice.PatientID, Modality="RTSTRUCT")
        dataset.StructureSetROISequence = []
        dataset.ROIContourSequence = []
        for roi_number, (name, contours) in enumerate(contours_by_name.items(), FIRST_ROI_NUMBER):
            roi = create_item(ROINumber=roi_number, ROIName=name)
            roi.ReferencedFrameOfReferenceUID = frame_of_reference_uid or first_slice.FrameOfReferenceUID
            dataset.StructureSetROISequence.append(roi)
            contour_items = [self._create_contour_item(points) for points in contours]
            # In reverse order, so that only the ROI numbers pair the two sequences.
            dataset.ROIContourSequence.insert(
                0, create_item(ReferencedROINumber=roi_number, ContourSequence=contour_items)
            )
        return save_dataset(dataset, path)

    def _create_contour_item(self, points):
        return create_item(
            ContourGeometricType="POINT" if len(points) == 1 else "CLOSED_PLANAR",
            ContourData=round_decimals(np.array(points) @ self.axes.T + self.origin),
        )


class DicomFactory:
    """Writes DICOM with pydicom alone, so that the readers are tested on files that sigmadice did not write."""

    create_item = staticmethod(create_item)
    create_instance = staticmethod(create_instance)
    save_dataset = staticmethod(save_dataset)

    @staticmethod
    def write_series(directory, volume, axes=DEFAULT_AXES, patient="007", **attributes):
        """Write `volume` (x, y, z) as a CT series, with shuffled file names and alternating rescale slopes."""
        spacing = np.linalg.norm(axes, axis=0)
        x_direction, y_direction, _ = (axes / spacing).T
        shared_attributes = {
            "Modality": "CT",
            "SeriesInstanceUID": uid.generate_uid(),
            "FrameOfReferenceUID": uid.generate_uid(),
            "ImageOrientationPatient": round_decimals([x_direction, y_direction]),
            "PixelSpacing": round_decimals([spacing[1], spacing[0]]),
            "SliceThickness": 1,
            **attributes,
        }
        datasets = []
        paths = []
        for z, instance_number in enumerate(np.random.default_rng(0).permutation(volume.shape[2]).tolist()):
            dataset = create_instance(uid.CTImageStorage, patient, InstanceNumber=instance_number, **shared_attributes)
            dataset.ImagePositionPatient = round_decimals(ORIGIN + z * axes[:, 2])
            scale = 1 + z % 2
            dataset.RescaleSlope = 1 / scale
            dataset.RescaleIntercept = -1000
            dataset.set_pixel_data(((volume[..., z].T + 1000) * scale).astype(np.uint16), "MONOCHROME2", 16)
            datasets.append(dataset)
            paths.append(save_dataset(dataset, directory / f"{dataset.SeriesInstanceUID[-6:]} é{instance_number}"))
        return WrittenSeries(datasets, paths, axes, ORIGIN)

    @staticmethod
    def write_mammogram(path, pixels, photometric="MONOCHROME2", **attributes):
        """Write 12-bit `pixels` (x, y)."""
        dataset = create_instance(uid.DigitalMammographyXRayImageStorageForPresentation, Modality="MG", **attributes)
        dataset.set_pixel_data(pixels.T.astype(np.uint16), photometric, 12)
        save_dataset(dataset, path)

    @staticmethod
    def write_prediction(input_path, output_directory, label, class_names=("GTV",)):
        """Write sigmadice's DICOM objects for the first case of `input_path`, and return that case's image.

        `label` is an array of class numbers, or a function that computes it from the image.
        """
        source = read_dataset(input_path, check=False).cases[0].image
        image = load_image(source)
        if callable(label):
            label = label(image)
        names_by_number = dict(enumerate(class_names, 1))
        masks = {number: label == number for number in names_by_number}
        row = {"volume": 12.5, "volume_unit": "mm3", "agreement": 0.75, "epistemic": np.nan, "reason": "a reason"}
        write_dicom_outputs(
            output_directory,
            source,
            image,
            masks,
            names_by_number,
            probabilities={number: np.where(mask, 0.8, 0.2) for number, mask in masks.items()},
            inner_regions={number: np.zeros_like(mask) for number, mask in masks.items()},
            outer_regions=masks,
            uncertainty=label * 0.3,
            rows=[row | {"class": name, "status": "review", "case_status": "review"} for name in class_names],
        )
        return image


@pytest.fixture(scope="session")
def dicom_factory():
    return DicomFactory


@pytest.fixture(scope="session")
def volume():
    """Random CT numbers of shape (13, 11, 5)."""
    return np.random.default_rng(1).integers(-1000, 2000, (13, 11, 5))


@dataclass
class ExternalPrograms:
    """The validator dciodvfy, the rasterizer of plastimatch, and a local Orthanc server."""

    orthanc_url: str
    temporary_directory: Path

    def assert_accepted(self, source_path, output_directory, object_count):
        """Assert that each object has no validation error that its source lacks, and joins its study in Orthanc."""
        paths = sorted(output_directory.glob("*.dcm"))
        assert len(paths) == object_count
        study_id = self._store_instance(source_path)["ParentStudy"]
        for path in paths:
            assert self._find_errors(path) - self._find_errors(source_path) == set(), path.name
            response = self._store_instance(path)
            assert (response["Status"], response["ParentStudy"]) == ("Success", study_id)

    def rasterize_roi(self, rtstruct_path, series_directory, roi_name):
        """Return the mask (x, y, z) that plastimatch computes for an ROI."""
        input_options = ["--input", rtstruct_path, "--referenced-ct", series_directory]
        output_options = ["--output-prefix", self.temporary_directory, "--prefix-format", "nii.gz"]
        subprocess.run(["plastimatch", "convert", *input_options, *output_options], check=True, capture_output=True)
        return np.asarray(nibabel.load(self.temporary_directory / f"{roi_name}.nii.gz").dataobj) > 0

    @staticmethod
    def _find_errors(path):
        lines = subprocess.run(["dciodvfy", path], capture_output=True, text=True, errors="replace").stderr.splitlines()
        assert lines
        return {line for line in lines if line.startswith(("Error", "Abort"))}

    def _store_instance(self, path):
        with NO_PROXY_OPENER.open(f"{self.orthanc_url}/instances", path.read_bytes(), timeout=60) as response:
            return json.load(response)


@pytest.fixture(scope="session")
def external_programs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("orthanc")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = {
        "HttpPort": port,
        "RemoteAccessAllowed": False,
        "DicomServerEnabled": False,
        "StorageDirectory": str(directory),
    }
    (directory / "orthanc.json").write_text(json.dumps(settings))
    executable = shutil.which("Orthanc", path=f"{os.environ['PATH']}:/usr/sbin")
    assert executable, "install Debian's dicom3tools, orthanc and plastimatch"
    with subprocess.Popen([executable, f"--logfile={directory / 'log'}", directory / "orthanc.json"]) as server:
        try:
            while server.poll() is None and not _is_listening(port):
                time.sleep(0.1)
            assert server.poll() is None, (directory / "log").read_text()
            yield ExternalPrograms(f"http://127.0.0.1:{port}", tmp_path_factory.mktemp("plastimatch"))
        finally:
            server.terminate()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
