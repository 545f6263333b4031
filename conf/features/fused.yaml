# @package _global_
defaults:
  - override /view: learned
  - override /scheme: herding
  - override /classifier: fused

features:
  name: fused
  _target_: pipeline.Joined
  parts:
    - _target_: pipeline.Learned
    - _target_: pipeline.Texture
      resolution: null # It follows `resolution`.
  preset:
    resolution: 48x36
    epsilon: 0.2
