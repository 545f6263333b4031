# The paper's scheme 3, reconstructed from its text.
name: s3
_target_: pipeline.RatioSelector
ratios: [3, 2, 2, 1]
