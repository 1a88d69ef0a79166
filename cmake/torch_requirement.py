"""Tells the build backend that the wheel needs exactly the torch that it is built with."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, list[str]]:
    return {"dependencies": [f"torch=={version('torch').partition('+')[0]}", *settings["others"]]}


def dynamic_wheel(settings: Mapping[str, Any]) -> dict[str, bool]:
    """A wheel that is built from the sdist may meet another torch."""
    return {"dependencies": True}
