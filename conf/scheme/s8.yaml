# The paper's scheme 8, reconstructed from its text.
name: s8
_target_: pipeline.RatioSelector
ratios: [2, 2, 2, 2]
