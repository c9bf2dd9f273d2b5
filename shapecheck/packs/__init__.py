"""The pack that ships with shapecheck. It uses the public names alone, and a module placed here is found by itself."""

# A kernel's file is imported at its first call, where a test may have mocked `sys.modules`. All of them share these.
import jaxtyping  # noqa: F401

import shapecheck.extend
import shapecheck.vocabulary  # noqa: F401
