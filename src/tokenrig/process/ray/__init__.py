"""Children on the nodes of a Ray cluster: parent, `bridge`, `driver`, `host`, child."""
