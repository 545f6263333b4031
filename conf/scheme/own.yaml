# For a class of your own, named by scheme._target_.
_target_: null
