name: fixed
_target_: pipeline.FixedProtocol
