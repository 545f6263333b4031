name: illumination-normalised
_target_: pipeline.IlluminationNormalised
preset:
  resolution: 48x42
  epsilon: 0.2
