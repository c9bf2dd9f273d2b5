import subprocess
import sys
import zipfile

from tests.helpers import CASES, ROOT


def test_a_wheel_works_outside_the_checkout(project):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", project.path], cwd=ROOT, check=True
    )
    [wheel] = project.path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(project.path)
    assert (project.path / "shapecheck" / "py.typed").exists()
    assert project.python("-c", "import shapecheck; print(shapecheck.__file__)").stdout.startswith(str(project.path))
    assert project.python("-m", "shapecheck", "replay", CASES / "founding").returncode == 0
