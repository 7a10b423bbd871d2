"""tokenrig's own CPU engine. Python describes a model as a list of operations, and C runs them."""
