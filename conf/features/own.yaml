# For a class of your own, named by features._target_.
_target_: null
