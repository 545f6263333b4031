name: all
_target_: pipeline.AllSelector
