"""OpenVINO GenAI's continuous-batching pipeline, in a worker."""
