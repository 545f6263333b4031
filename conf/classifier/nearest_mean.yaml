name: nearest_mean
_target_: pipeline.NearestMeanClassifier
