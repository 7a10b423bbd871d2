"""An empty cache folder for a test, without the seconds that compiling the kernels takes."""

import shutil

from tokenrig.backends.native.compiler import choose_kernels


def new_cache(folder):
    """Call it while TOKENRIG_CACHE is still the usual one."""
    if not (folder / "kernels").exists():
        shutil.copytree(choose_kernels().path.parent, folder / "kernels")
    return str(folder)
