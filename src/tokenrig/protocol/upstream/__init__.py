"""The client's side of OpenAI's API: requests to a remote, and its replies as events."""
