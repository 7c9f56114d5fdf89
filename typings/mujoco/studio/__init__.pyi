# The compiled parts of this package have no type stubs.
from typing import Any

def __getattr__(name: str) -> Any: ...
