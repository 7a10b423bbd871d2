"""Messages to chat groups and programs when a run starts and ends."""
