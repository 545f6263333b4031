# The paper's scheme 2, reconstructed from its text.
name: s2
_target_: pipeline.RatioSelector
ratios: [3, 3, 1, 1]
