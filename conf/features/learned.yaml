# @package _global_
defaults:
  - override /view: learned
  - override /scheme: herding
  - override /classifier: nearest_mean

features:
  name: learned
  _target_: pipeline.Learned
  preset:
    resolution: 150x150 # The network takes no other.
    epsilon: 0.2
