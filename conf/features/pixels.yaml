name: pixels
_target_: pipeline.Pixels
preset:
  resolution: 32x16
  epsilon: 0.05
