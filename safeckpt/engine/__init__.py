"""One save or one restore, with no signals and no schedule. Start reading at checkpointer.py."""
