import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr

from pipeline import independency
from pipeline.lighting.directions import compute_off_axis_angles


def compute_naive_independency(X, components=None):
    """Compute D by the paper's definition: one PCA of the other images for each image."""
    X = X / np.linalg.norm(X, axis=1, keepdims=True)
    D = []
    for i, x in enumerate(X):
        _, s, Vt = np.linalg.svd(np.delete(X, i, axis=0), full_matrices=False)
        P = Vt[s > 1e-9][:components]
        D.append(np.abs(x - P.T @ (P @ x)).sum())
    return np.array(D)


@given(st.integers(0, 999), st.integers(2, 12), st.integers(1, 30), st.none() | st.integers(1, 14))
def test_closed_form_matches_leave_one_out_pca(seed, image_count, pixel_count, components):
    X = np.random.default_rng(seed).uniform(0, 255, (image_count, pixel_count))
    assert independency(X, components=components) == pytest.approx(
        compute_naive_independency(X, components), abs=1e-6
    )


def test_linearly_dependent_rows_have_zero_independency():
    X = np.random.default_rng(0).uniform(0, 255, (9, 40))
    X[1] = 0.3 * X[0]
    X[4] = X[2] + 2 * X[3]
    D = independency(X.astype(np.float32))
    assert D[:5].tolist() == [0] * 5
    assert D[5:] == pytest.approx(compute_naive_independency(X)[5:], abs=1e-5)


def test_independency_is_per_subject_and_nan_for_zero_rows():
    X = np.random.default_rng(0).uniform(0, 255, (9, 20))
    X[8] = 0
    D = independency(X, list("ababababa"))
    assert D[1::2] == pytest.approx(compute_naive_independency(X[1::2]))
    assert D[:8:2] == pytest.approx(compute_naive_independency(X[:8:2]))
    assert np.isnan(D[8])


def test_independency_on_yale_b_matches_definition_and_increases_with_light_angle(yale):
    rows = yale.subjects == "yaleB01"
    X = yale.resized((32, 16))[rows].reshape(64, -1).astype(float)
    assert independency(X) == pytest.approx(compute_naive_independency(X), rel=1e-6)
    assert spearmanr(independency(X), compute_off_axis_angles(yale.lights[rows])).statistic > 0.7
