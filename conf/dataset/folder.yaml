# A directory or zip with a subdirectory per subject, or with the subject in each file name.
name: folder
_target_: pipeline.load_folder
path: null
subject: null # the path component that names the subject, if ambiguous: folder2, word1, one, ...
pattern: null
encoding: null # of the names in a legacy zip, such as cp932
