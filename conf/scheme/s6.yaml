# The paper's scheme 6, reconstructed from its text.
name: s6
_target_: pipeline.RatioSelector
ratios: [0, 2, 3, 3]
