"""Grouping unlabeled faces by average linkage on cohort-normalized scores.

A normalized score is linear in each face's embedding and cohort offset. The mean score between
two clusters is therefore the score between their means, which lets blocks be clustered apart.
"""

import math

import numpy as np
from sklearn.cluster import AgglomerativeClustering, MiniBatchKMeans

from pipeline.features.cohort import Cohort
from pipeline.utils.arrays import split_blocks

UNASSIGNED = -1
_BLOCK_SIZE = 4096  # faces; linkage takes memory quadratic in this
_CELLS_PER_BLOCK = 8
_MIN_MARGIN = 4  # between a face's scores for its best two clusters, in `Cohort.tail_scale`


def cluster_embeddings(embeddings: np.ndarray, cohort: Cohort) -> np.ndarray:
    """Label unit rows from 0, largest cluster first. Singleton or ambiguous rows are UNASSIGNED."""
    points = np.column_stack([embeddings, cohort.compute_offsets(embeddings)]).astype(np.float32)
    threshold, margin = cohort.base_threshold, _MIN_MARGIN * cohort.tail_scale
    labels = _link_points(points, threshold)
    return _rank_clusters(_assign_points(points, labels, threshold, margin))


def _compute_scores(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    return points[:, :-1] @ others[:, :-1].T - points[:, -1:] - others[:, -1]


def _link_points(points: np.ndarray, threshold: float) -> np.ndarray:
    """Cluster blocks of similar points, and then the means of their clusters."""
    if len(points) < 2:
        return np.full(len(points), UNASSIGNED)
    if len(points) <= _BLOCK_SIZE:
        linkage = AgglomerativeClustering(
            None, metric="precomputed", linkage="average", distance_threshold=1 - threshold
        )
        return _rank_clusters(linkage.fit_predict(1 - _compute_scores(points, points)))
    block_count = math.ceil(len(points) / _BLOCK_SIZE)
    cells = MiniBatchKMeans(_CELLS_PER_BLOCK * block_count, random_state=0).fit_predict(points)
    labels = np.full(len(points), UNASSIGNED)
    for rows in np.array_split(np.argsort(cells, kind="stable"), block_count):
        block_labels = _link_points(points[rows], threshold)
        labels[rows] = np.where(block_labels < 0, UNASSIGNED, block_labels + labels.max() + 1)
    # Singletons are clustered again, if they are few enough for the recursion to terminate.
    if 2 * (is_singleton := labels == UNASSIGNED).sum() <= len(points):
        labels[is_singleton] = labels.max() + 1 + np.arange(is_singleton.sum())
    merged = _link_points(_compute_means(points, labels), threshold)
    merged = np.where(merged < 0, len(merged) + np.arange(len(merged)), merged)
    return _rank_clusters(np.append(merged, UNASSIGNED)[labels])


def _assign_points(
    points: np.ndarray, labels: np.ndarray, threshold: float, margin: float
) -> np.ndarray:
    """Assign each point to its best cluster, if its mean score there is unambiguous."""
    means, sizes = _compute_means(points, labels), np.bincount(labels[labels >= 0])
    assigned = np.full(len(points), UNASSIGNED)
    for rows in split_blocks(np.arange(len(points)), _BLOCK_SIZE // 4) if len(means) else ():
        scores = _compute_scores(points[rows], means)
        members = np.flatnonzero(labels[rows] >= 0)
        member_labels, self_scores = labels[rows[members]], 1 - 2 * points[rows[members], -1]
        corrections = (scores[members, member_labels] - self_scores) / (sizes[member_labels] - 1)
        scores[members, member_labels] += corrections
        best = scores.max(axis=1, keepdims=True)
        is_certain = (best[:, 0] >= threshold) & ((scores > best - margin).sum(axis=1) == 1)
        assigned[rows] = np.where(is_certain, scores.argmax(axis=1), UNASSIGNED)
    return assigned


def _compute_means(points: np.ndarray, labels: np.ndarray) -> np.ndarray:
    is_assigned = labels >= 0
    sums = np.zeros((labels.max(initial=UNASSIGNED) + 1, points.shape[1]), np.float32)
    np.add.at(sums, labels[is_assigned], points[is_assigned])
    return sums / np.bincount(labels[is_assigned])[:, None].astype(np.float32)


def _rank_clusters(labels: np.ndarray) -> np.ndarray:
    """Renumber by decreasing size and then by first row. A cluster of one becomes UNASSIGNED."""
    values, first_rows, inverse, sizes = np.unique(labels, True, True, True)
    sizes[values == UNASSIGNED] = 0
    ranks = np.argsort(np.lexsort((first_rows, -sizes)))
    return np.where(sizes > 1, ranks, UNASSIGNED)[inverse]
