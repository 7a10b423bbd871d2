"""`tokenrig kernels`."""

from tokenrig.cli.render.text import printable


def kernels() -> None:
    """Compile the native engine's kernels now, as for an image that will have no compiler."""
    from tokenrig.backends.native.compiler import build_all, choose_kernels

    for name, result in build_all().items():
        print(printable(f"{name}: {result}"))
    choice = choose_kernels()
    for note in choice.notes:
        print(printable(f"Passed over: {note}."))
    print(f"This machine uses {choice.target.name}.")
