"""Fits the requirements in pyproject.toml to the environment, so that installing replaces no runtime."""

import os
import site
import sys
from importlib.metadata import distributions
from pathlib import Path

from hatchling.metadata.plugin.interface import MetadataHookInterface


class FitToEnvironment(MetadataHookInterface):
    def update(self, metadata):
        sys.path.insert(0, self.root)
        from bisect_trt.backends.tensorrt.installing import fitted_requirement

        # An isolated build has its own sys.path, and perhaps its own venv. The active one is still on PATH.
        prefixes = [Path(folder).parent for folder in os.get_exec_path()]
        active = [str(prefix) for prefix in prefixes if (prefix / "pyvenv.cfg").exists()]
        folders = [*site.getsitepackages(), *site.getsitepackages(active)]
        packages = [package.name for package in distributions(path=folders) if package.name]

        def fitted(requirements):
            return [new for old in requirements if (new := fitted_requirement(old, packages))]

        metadata["dependencies"] = fitted(self.config["dependencies"])
        extras = {name: fitted(requirements) for name, requirements in self.config["extras"].items()}
        metadata["optional-dependencies"] = extras
