name: facility_location
_target_: pipeline.FacilityLocationSelector
