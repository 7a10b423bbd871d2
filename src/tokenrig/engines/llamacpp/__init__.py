"""The llamacpp engine: our scheduler over llama.cpp's library, in a worker."""
