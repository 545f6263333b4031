# Rendered faces under Yale B's 64 lights. No download.
name: synthetic
_target_: pipeline.load_synthetic
subjects: 38
seed: 0
