name: random
_target_: pipeline.RandomSelector
