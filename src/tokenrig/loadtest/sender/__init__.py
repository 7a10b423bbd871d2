"""The code of the sender processes, which send the load and timestamp the replies."""
