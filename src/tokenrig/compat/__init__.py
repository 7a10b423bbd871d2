"""Other servers' APIs, as thin adapters over ours."""
