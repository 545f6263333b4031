# @package _global_
# The recipe's features, and its classifier unless one is named.
defaults:
  - override /classifier: null

features:
  name: auto
