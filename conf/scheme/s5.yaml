# The paper's scheme 5, reconstructed from its text.
name: s5
_target_: pipeline.RatioSelector
ratios: [1, 1, 3, 3]
