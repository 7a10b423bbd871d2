"""What is sent: prompts, conversations and request bodies."""
