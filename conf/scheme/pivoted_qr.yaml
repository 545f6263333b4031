name: pivoted_qr
_target_: pipeline.PivotedQRSelector
