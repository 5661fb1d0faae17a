"""The files of a run: the checkpoint format, atomic writes and resharding."""
