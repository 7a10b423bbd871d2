"""The run's own process, which prepares a load test and coordinates its senders."""
