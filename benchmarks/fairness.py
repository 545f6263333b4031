"""FPIR in each group of UTKFace, on the half that no cohort or threshold was built from.

    python -m benchmarks.fairness --data DIR

A gallery has one image of each subject, and every other image of the group is a probe. The set has
no identity labels, so the few subjects who recur count as false positives.
"""

import numpy as np

from benchmarks.common import (
    create_parser,
    extract_feature_set,
    load_utkface_half,
    print_header,
    print_row,
)
from pipeline.align import align_faces
from pipeline.gallery.recognition_pipeline import Framing

SUBJECT_COUNTS = 1, 3, 10


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--trials", type=int, default=40)
    options = parser.parse_args()
    faces = align_faces(load_utkface_half(options.data, 1), detect=False)
    groups = np.unique(faces.subjects)
    print_header("recipe", "subjects", *groups)
    for recipe in ("embedding", "fused"):
        features = extract_feature_set(faces, np.arange(len(faces)), Framing.CROPS, recipe)
        for subject_count in SUBJECT_COUNTS:
            cells = []
            for group in groups:
                rng, accepted = np.random.default_rng(0), []
                for _ in range(options.trials):
                    rows = rng.permutation(np.flatnonzero(faces.subjects == group))
                    gallery, probes = np.split(rows, [subject_count])
                    rule = features.calibrate_rule(gallery, gallery, 1)
                    predictions = features.score_split(gallery, probes, 0, 1)
                    accepted.append(rule.accept_predictions(predictions))
                cells.append(np.array(accepted))
            print_row(f"`{recipe}`", subject_count, *cells)


if __name__ == "__main__":
    main()
