"""Forward passes: what runs a model under the scheduler."""
