"""Starting an entry point as another process, and talking to it."""
