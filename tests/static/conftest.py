import json

import pytest


@pytest.fixture
def check(project):
    """Checks some paths, and gives the JSON report."""

    def run(*arguments):
        result = project.shapecheck("check", "--format", "json", *arguments)
        assert result.stderr == ""
        return json.loads(result.stdout)

    return run
