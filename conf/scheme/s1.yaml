# The paper's scheme 1, reconstructed from its text.
name: s1
_target_: pipeline.RatioSelector
ratios: [4, 4, 0, 0]
