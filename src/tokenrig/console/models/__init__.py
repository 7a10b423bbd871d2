"""The served models, and a chat with them."""
