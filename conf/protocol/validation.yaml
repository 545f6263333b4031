name: validation
_target_: pipeline.ValidationProtocol
