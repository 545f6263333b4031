name: robust_src
_target_: pipeline.RobustSRCClassifier
epsilon: ${oc.select:features.preset.epsilon,0.05}
solver: exact
