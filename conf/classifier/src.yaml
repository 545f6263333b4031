name: src
_target_: pipeline.SRCClassifier
epsilon: ${oc.select:features.preset.epsilon,0.05}
solver: exact
