# The paper's scheme 4, reconstructed from its text.
name: s4
_target_: pipeline.RatioSelector
ratios: [1, 3, 3, 1]
