name: texture
_target_: pipeline.PatchSubspaceClassifier
patch: 12
shift: 4
chance: 1.5
rank: 4
