# The plain keys (T, resolution, repeats, seed, ...),
# with their types and defaults, are the schema in pipeline/tasks/config.py.
defaults:
  - schema
  - dataset: synthetic
  - protocol: auto
  - view: pixels
  - scheme: s5
  - classifier: src
  # Each of these may override the groups above it, and the command line overrides them all.
  - features: pixels
  - recipe: paper
  - task: evaluate
  - experiment: null
  - override hydra/help: lumipick
