"""The way into a job's processes, which `audit` and `fix` share. It needs only Python itself."""

import os
from pathlib import Path


def environment(**variables: str) -> dict[str, str]:
    """This process's, such that each Python of a job runs `sitecustomize` and sees `variables`."""
    folder = str(Path(__file__).parent)
    others = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    search_path = others if folder in others else [folder, *others]
    return os.environ | variables | {"PYTHONPATH": os.pathsep.join(search_path)}
