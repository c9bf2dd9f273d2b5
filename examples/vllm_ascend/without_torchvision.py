"""A pytest plugin for a machine that lacks torchvision, which vLLM's vision models import but these tests never use."""

import importlib.util
import sys
from unittest.mock import MagicMock

if importlib.util.find_spec("torchvision") is None:
    import transformers.utils.import_utils

    transformers.utils.import_utils.is_torchvision_available()  # It remembers the answer, so ask before the mocks.
    for name in ("", ".transforms", ".transforms.functional", ".transforms.v2", ".transforms.v2.functional"):
        sys.modules[f"torchvision{name}"] = MagicMock(__spec__=importlib.util.spec_from_loader("torchvision", None))
