name: randomfaces
_target_: pipeline.Randomfaces
n_components: 504
preset:
  resolution: 96x84
  epsilon: 0.05
