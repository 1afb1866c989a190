"""Put models/ and configs/ into the wheel.

An editable install reads them from the checkout, and a copy would shadow the package itself.
"""

from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class BundledData(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version != "editable":
            for name in ("models", "configs"):
                build_data["force_include"][name] = f"jaxinterp/data/{name}"
