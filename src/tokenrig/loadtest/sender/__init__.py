"""Runs in the sender processes: puts load on the server, and stamps what comes back."""
