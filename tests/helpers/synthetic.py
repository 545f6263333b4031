"""Directories of synthetic face images."""

from functools import cache

import numpy as np
from PIL import Image

import pipeline

SUBJECTS = ("ann", "bob", "cy", "di", "ed", "flo", "gus", "hal", "ivy", "jo", "kim", "lou")


@cache
def load_synthetic_faces():
    return pipeline.load_synthetic(subjects=len(SUBJECTS))


def save_images(directory, images):
    for name, pixels in images.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.asarray(pixels).astype(np.uint8)).save(directory / name)
    return directory


def get_image(subject, index):
    """Return one of a subject's 64 images, ordered from frontal to oblique light."""
    faces, rows = load_synthetic_faces(), np.arange(64) + 64 * SUBJECTS.index(subject)
    order = np.argsort(np.abs(faces.lights[rows]).sum(axis=1), kind="stable")
    return faces.pixels[rows[order[index]]]


def write_subjects(directory, subjects, indices):
    images = {f"{subject}/{i}.png": get_image(subject, i) for subject in subjects for i in indices}
    return save_images(directory, images)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
