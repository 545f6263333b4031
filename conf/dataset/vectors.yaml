# Precomputed features, one vector per row: .npz, .mat, CSV, or .npy with a file of labels.
name: vectors
_target_: pipeline.load_vectors
path: null
labels: null
vectors_key: null
labels_key: null
encoding: null # UTF-8
