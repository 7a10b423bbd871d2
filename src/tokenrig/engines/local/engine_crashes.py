"""What to try when a worker has died of a signal."""

_OTHER_ENGINE = {
    "native": "llamacpp",
    "llamacpp": "native",
    "transformers": "native",
    "openvino": "native",
}
_REBUILD = {
    "native": "Delete the kernels folder in tokenrig's cache, so that they are compiled again",
    "llamacpp": (
        "Compile llama.cpp on this machine: run 'pip uninstall llama-cpp-python', and install the "
        "llamacpp extra again with --no-cache-dir"
    ),
    "transformers": "Install a build of PyTorch for this CPU",
    "openvino": "Install a build of OpenVINO for this CPU",
}


def remedy_for(signal: str | None, engine: str) -> str | None:
    """None for a signal that somebody sent on purpose, such as SIGTERM."""
    other = f'engine = "{_OTHER_ENGINE[engine]}"' if engine in _OTHER_ENGINE else "another engine"
    match signal:
        case "SIGILL":
            rebuild = _REBUILD.get(engine, "Install the engine again on this machine")
            return f"It used an instruction that this CPU refused. {rebuild}. Or try {other}."
        case "SIGKILL":
            return (
                "Unless somebody killed it, the system ran out of memory. Lower cache_tokens or "
                "context, use smaller weights, or set memory_limit."
            )
        case "SIGBUS":
            return (
                "A file that it had mapped was cut short or could not be read. Check that the "
                "model's files and tokenrig's cache are not being rewritten, and that their disk "
                "is sound and not full."
            )
        case "SIGSEGV" | "SIGABRT" | "SIGFPE":
            return (
                f"The {engine} engine crashed, and may have logged why just before. Fetch the "
                f"model again in case it is damaged, or try {other}."
            )
    return None
