"""Imports the module $STAND_IN_SHADOW in every process that imports $STAND_IN_AFTER, right after it."""

import importlib
import os
import sys


class ShadowAfterImport:
    def find_spec(self, name, path, target=None):
        if name != os.environ["STAND_IN_AFTER"]:
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others))
        load = spec.loader.exec_module

        def load_with_shadow(module):
            load(module)
            importlib.import_module(os.environ["STAND_IN_SHADOW"])

        spec.loader.exec_module = load_with_shadow
        return spec


sys.meta_path.insert(0, ShadowAfterImport())
