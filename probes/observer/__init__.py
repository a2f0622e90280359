"""The program that runs in the sandbox. It tries things and reports; the runner judges.

Its modules are joined and sent as source, so they use only the standard library, and not each other.
It is given no secret of the runner's: it returns hashes.
"""

from importlib import resources

SOURCE = "\n".join(
    resources.files(__package__).joinpath(f"{name}.py").read_text()
    for name in ("files", "git", "network", "processes", "main")
)
