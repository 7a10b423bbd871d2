"""What all local engines share: the worker process, and the server's side of it."""
