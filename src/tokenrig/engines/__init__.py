"""Everything that turns a request into a stream of events."""
