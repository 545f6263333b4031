name: nearest_subspace
_target_: pipeline.NearestSubspaceClassifier
