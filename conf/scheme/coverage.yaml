name: coverage
_target_: pipeline.CoverageSelector
