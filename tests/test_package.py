import ast
import json
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import d2r

ROOT = Path(__file__).parents[1]
LAYERS = [
    "errors",
    "geometry",
    "ops",
    "data",
    "io",
    "evaluation",
    "pipeline",
    "features",
    "rankers",
    "fusion",
    "head",
    "training",
    "report",
    "cli",
]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


def imports(path):
    """The dotted name of everything that a module or notebook imports, inside functions too."""
    source = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        cells = [cell for cell in json.loads(source)["cells"] if cell["cell_type"] == "code"]
        source = re.sub(r"(?m)^[%!].*", "", "\n".join("".join(cell["source"]) for cell in cells))
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def canonical(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def libraries(*patterns):
    paths = [path for pattern in patterns for path in ROOT.glob(pattern)]
    modules = {name.split(".")[0] for path in paths for name in imports(path)}
    modules -= {*sys.stdlib_module_names, "d2r", "benchmarks", "tests", "train"}
    providers = packages_distributions()
    return {canonical(providers.get(module, [module])[0]) for module in modules}


def test_a_folder_imports_only_from_earlier_ones():
    upward = []
    for path in ROOT.glob("d2r/*/**/*.py"):
        folder = path.relative_to(ROOT).parts[1]
        # `import d2r` reaches every layer through the lazy names, so only the last may use it.
        allowed = LAYERS[: LAYERS.index(folder) + 1]
        for name in imports(path) if folder != LAYERS[-1] else ():
            package, layer, *_ = f"{name}.".split(".")
            if package == "d2r" and layer not in allowed:
                upward.append(f"{path.relative_to(ROOT)} imports {name}")
    assert not upward


def test_the_dependencies_are_what_the_package_imports():
    # Whoever uses one of their objects has it, and ultralytics brings OpenCV.
    optional = {"supervision", "transformers", "ultralytics", canonical(packages_distributions()["cv2"][0])}
    indirect = {"jsonargparse", "pycocotools"}  # for LightningCLI and for torchmetrics' mAP
    declared = set(map(canonical, PROJECT["dependencies"] + EXTRAS["export"]))
    assert (libraries("d2r/**/*.py", "train.py") - optional) | indirect == declared


def test_the_dev_extra_covers_tests_notebooks_and_benchmarks():
    declared = set(map(canonical, PROJECT["dependencies"] + EXTRAS["export"] + EXTRAS["dev"]))
    assert not libraries("tests/**/*.py", "notebooks/*.ipynb", "benchmarks/*.py") - declared


def test_every_public_name_loads():
    assert "fit" in d2r.__all__
    assert [getattr(d2r, name).__name__ for name in d2r.__all__] == d2r.__all__
