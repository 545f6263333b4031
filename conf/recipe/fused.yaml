# @package _global_
# Texture and dlib's network together. The features set the default view, scheme and classifier.
defaults:
  - override /features: fused

recipe: fused
