# @package _global_
# The app as it is.
