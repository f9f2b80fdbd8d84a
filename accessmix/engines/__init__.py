"""What exists only because of how torch and DeepSpeed run a model.

That is compile, checkpointing and the kinds of parallelism. `patches` lists what is changed there.
"""
