"""Installs packages into this Python's environment: with uv where that works, else with pip.

uv is several times quicker, but it doesn't read pip's configuration. So it is told pip's index,
certificates and proxy, and pip does the work if uv fails all the same.

The arguments are those that both `pip install` and `uv pip install` take.
"""

import ast
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

INSTALL = ["install", "--quiet", "-c", str(Path(__file__).parents[1] / "constraints.txt")]
UV = Path(sys.executable).with_name("uv")
# By pip's setting, the variables that tell uv the same.
VARIABLES = {
    "index-url": ["UV_DEFAULT_INDEX"],
    "cert": ["SSL_CERT_FILE"],
    "proxy": ["HTTP_PROXY", "HTTPS_PROXY"],
}
# With any of these, uv would look where pip has been told not to, or be turned away.
ONLY_FOR_PIP = {"no-index", "pypi-url", "client-cert", "trusted-host", "no-binary"}


def pip_settings(listing):
    """From the output of `pip config list`, with pip's order of precedence."""
    found = dict(line.split("=", 1) for line in listing.splitlines() if "=" in line)
    return {
        key.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "install.", ":env:.")
        for key, value in found.items()
        if key.startswith(section)
    }


def uv_variables(settings):
    """None if only pip can honour these settings."""
    if ONLY_FOR_PIP & settings.keys():
        return None
    return {name: settings[key] for key in VARIABLES.keys() & settings for name in VARIABLES[key]}


def find_pip():
    """A new environment borrows the pip of its Python, since installing its own takes 4 s."""
    own = [sys.executable, "-m", "pip"]
    if importlib.util.find_spec("pip"):
        return own
    borrowed = [sys._base_executable, "-m", "pip", "--python", sys.executable]
    if subprocess.run([*borrowed, "--version"], capture_output=True).returncode == 0:
        return borrowed
    if subprocess.run([sys.executable, "-m", "ensurepip"], stdout=subprocess.DEVNULL).returncode:
        sys.exit("This Python has no pip. Install it (on Debian: python3-pip), and run make again.")
    return own


def install_with_uv(pip, arguments):
    listing = subprocess.run([*pip, "config", "list"], capture_output=True, text=True)
    variables = uv_variables(pip_settings(listing.stdout))
    if listing.returncode or variables is None:
        return False
    if not UV.exists():
        fetch = [*pip, *INSTALL, "--only-binary", "uv", "uv"]
        if subprocess.run(fetch, capture_output=True).returncode:
            return False
    command = [UV, "pip", *INSTALL, "--python", sys.executable, *arguments]
    ran = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if ran.returncode:
        print(f"{ran.stderr}uv could not install it, so pip will, more slowly.", file=sys.stderr)
    return not ran.returncode


def main(arguments):
    pip = find_pip()
    if not install_with_uv(pip, arguments):
        quiet = "--disable-pip-version-check"
        sys.exit(subprocess.run([*pip, *INSTALL, quiet, *arguments]).returncode)


if __name__ == "__main__":
    main(sys.argv[1:])
