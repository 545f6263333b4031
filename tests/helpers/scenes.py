"""Test images, composed from the real data sets at run time."""

import zipfile
from functools import cache

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from pipeline import load_folder


@cache
def _read_member(archive_path, name):
    with zipfile.ZipFile(archive_path) as archive:
        return Image.open(archive.open(name)).convert("RGB")


def read_photograph(data, subject, number=1):
    """Return a 640×480 photograph from Georgia Tech."""
    return _read_member(data / "gt_db.zip", f"gt_db/s{subject:02}/{number:02}.jpg").copy()


def read_crop(data, subject, number=1):
    """Return a 92×112 crop from ORL."""
    return _read_member(data / "att_faces.zip", f"att_faces/s{subject}/{number}.pgm").copy()


def read_scenery(index=0, size=(640, 427)):
    return Image.fromarray(load_sample_images().images[index]).resize(size)


def paste_image(scene, image, corner, scale=1):
    scene = scene.copy()
    scene.paste(image.resize(np.multiply(image.size, scale).astype(int).tolist()), corner)
    return scene


def create_dataset(directory, **images_by_subject):
    """Save each subject's images, and load them in the order given."""
    for subject, images in images_by_subject.items():
        (directory / subject).mkdir(parents=True)
        for index, image in enumerate(images):
            image.save(directory / subject / f"{index}.png", compress_level=1)
    return load_folder(directory)


def get_centers(boxes):
    return (boxes[..., :2] + boxes[..., 2:]) / 2
