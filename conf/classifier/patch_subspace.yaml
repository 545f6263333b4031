name: patch_subspace
_target_: pipeline.PatchSubspaceClassifier
patch: 8
shift: 1
