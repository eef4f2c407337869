"""Installed outside the checkout, the package runs the README's example."""

import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from tests.helpers import ROOT, run_python
from tests.kernels.backends import FASTEST_ON_CPU, FASTEST_WITHOUT_C
from tests.test_docs import python_blocks

PIP = ("-m", "pip", "--quiet", "--disable-pip-version-check")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")  # torch comes from the running environment.
FOLDERS = ("precision_kit", "benchmarks", "docs", "examples", "scripts", "tests")
SOURCES = {
    path.relative_to(ROOT)
    for pattern in (
        *(f"{folder}/**/*" for folder in FOLDERS),
        "*.md",
        "*.cfg",
        "*.py",
        "*.toml",
        "*.yml",
        "M*",
        ".gitignore",
    )
    for path in ROOT.glob(pattern)
    if path.is_file() and "__pycache__" not in path.parts and path.suffix != ".so"
}


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git", "git without a compiler"])
def test_the_readme_example_runs_from_an_installed_copy(source, tmp_path):
    project, site = tmp_path / "project", tmp_path / "site"
    for name in SOURCES:
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, project / name)
    if source == "wheel":  # By way of the source distribution, so that it is checked too.
        run_python("-m", "build", "--no-isolation", project, cwd=tmp_path)
        (requirement,) = project.glob("dist/*.whl")
        with tarfile.open(*project.glob("dist/*.tar.gz")) as sdist:  # It has all that its tests read.
            assert SOURCES - {Path(*Path(name).parts[1:]) for name in sdist.getnames()} == set()
    else:
        git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], ["-c", "commit.gpgsign=false", "commit", "-m", "Test"]):
            subprocess.run([*git, *command], check=True, capture_output=True)
        requirement = f"git+{project.as_uri()}"
    compiler = {"CC": str(tmp_path / "no-compiler")} if "without" in source else {}
    env = {"CFLAGS": "-ffast-math", **compiler}  # It must not reach the user's arithmetic.
    run_python(*PIP, "install", *OFFLINE, "--target", site, requirement, cwd=tmp_path, env=env)

    def files(package):
        return {path.relative_to(package) for path in package.rglob("*") if path.suffix in (".py", ".typed")}

    assert files(site / "precision_kit") == files(ROOT / "precision_kit")
    assert (site / "precision_kit" / "py.typed").exists()
    assert (site / "bin" / "precision-kit").exists()
    script = "\n".join(
        [
            *python_blocks(ROOT / "README.md"),
            "assert torch.tensor(1e-38) / 8 > 0",
            "print(pk.int8_backend_for('cpu'))",
            "print(pk.__file__)",
        ]
    )
    output = run_python("-c", script, cwd=tmp_path, env={"PYTHONPATH": str(site)}).stdout
    backend = FASTEST_WITHOUT_C if compiler else FASTEST_ON_CPU
    assert output.splitlines()[-2:] == [backend, str(site / "precision_kit" / "__init__.py")]
    assert (tmp_path / "model.safetensors").exists()
