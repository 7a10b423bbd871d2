"""The search for the highest load at which an endpoint meets its SLOs."""
