# @package _global_
# Needs no model files. The features set the default classifier.
defaults:
  - override /scheme: coverage
  - override /features: texture

recipe: texture
