name: learned
_target_: pipeline.Learned
