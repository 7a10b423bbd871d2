"""Tables and progress, as text for a terminal."""
