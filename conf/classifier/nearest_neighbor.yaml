name: nearest_neighbor
_target_: pipeline.NearestNeighborClassifier
