name: eigenfaces
_target_: pipeline.Eigenfaces
n_components: 504
preset:
  resolution: 96x84
  epsilon: 0.05
