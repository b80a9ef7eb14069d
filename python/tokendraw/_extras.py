"""Optional dependencies, imported when they are first used."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"this needs {module}, which comes with the extra '{extra}': "
            f"pip install 'tokendraw[{extra}]' ({error})",
            name=module,
        ) from error
