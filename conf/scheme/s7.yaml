# The paper's scheme 7, reconstructed from its text.
name: s7
_target_: pipeline.RatioSelector
ratios: [0, 0, 4, 4]
