"""The face gallery: enrollment, calibration, identification and serialization."""

from pipeline.gallery.gallery import Gallery
from pipeline.gallery.identification import Match

__all__ = ["Gallery", "Match"]
