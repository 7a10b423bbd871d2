"""The backend over llama.cpp."""
