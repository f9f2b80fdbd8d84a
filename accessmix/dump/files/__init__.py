"""The files of a dump. This knows nothing of models, so a capture can be saved through it too."""
