name: fused
_target_: pipeline.FusedClassifier
parts: # one for each part of the features
  - _target_: pipeline.NearestMeanClassifier
  - _target_: pipeline.PatchSubspaceClassifier
    patch: 12
    shift: 4
    chance: 1.5
    rank: 4
weights: [0.8, 0.2]
levels: [0.885, 0.235]
