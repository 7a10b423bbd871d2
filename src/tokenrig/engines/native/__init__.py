"""The native engine: our scheduler over our own C kernels, in a worker."""
