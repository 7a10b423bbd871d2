"""The worker of the native engine. Its forward pass is in backends/native."""
