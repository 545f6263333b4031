# A MATLAB file. Null values are inferred from the file.
name: mat
_target_: pipeline.load_mat
path: null
shape: null
images_key: null
labels_key: null
samples: null
order: F
