# By a manifest's quality column, or else by screening's own score.
name: quality
_target_: pipeline.QualitySelector
