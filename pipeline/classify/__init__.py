"""scikit-learn classifiers that match probes against a gallery, one sample a row."""

from pipeline.classify.base import NO_MATCH, GalleryClassifier, Predictions
from pipeline.classify.baselines import (
    CRCClassifier,
    NearestMeanClassifier,
    NearestNeighborClassifier,
    NearestSubspaceClassifier,
)
from pipeline.classify.composite import FusedClassifier
from pipeline.classify.patches import PatchSubspaceClassifier
from pipeline.classify.sparse import RobustSRCClassifier, SRCClassifier

__all__ = [
    "NO_MATCH",
    "CRCClassifier",
    "FusedClassifier",
    "GalleryClassifier",
    "NearestMeanClassifier",
    "NearestNeighborClassifier",
    "NearestSubspaceClassifier",
    "PatchSubspaceClassifier",
    "Predictions",
    "RobustSRCClassifier",
    "SRCClassifier",
]
