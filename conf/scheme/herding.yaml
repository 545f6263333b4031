name: herding
_target_: pipeline.HerdingSelector
