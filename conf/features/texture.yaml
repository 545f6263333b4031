# @package _global_
defaults:
  - override /classifier: texture

features:
  name: texture
  _target_: pipeline.Texture
  preset:
    resolution: 48x36
    epsilon: 0.2
