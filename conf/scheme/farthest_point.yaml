name: farthest_point
_target_: pipeline.FarthestPointSelector
