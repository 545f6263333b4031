# @package _global_
# The gallery fills in these groups by the input type: photographs or crops.
defaults:
  - override /view: null
  - override /scheme: null
  - override /features: auto

recipe: auto
