"""Build longrein-client from the parts of Longrein's source that a simulator needs."""

from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PARTS = ("__init__.py", "errors.py", "py.typed", "acting", "client", "protocol", "spaces")


class ClientParts(BuildHookInterface):
    def initialize(self, version, build_data):
        root = Path(self.root)
        from_sdist = (root / "PKG-INFO").exists()
        source = root / "longrein" if from_sdist else root.parents[1] / "src" / "longrein"
        build_data["force_include"] |= {str(source / part): f"longrein/{part}" for part in PARTS}
