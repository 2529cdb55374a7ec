"""The project as users install it."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from support.runs import ROOT, snapshot


def build_wheel(copy):
    """From a repository of its own at `copy`, through an sdist."""
    files = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT, text=True)
    for name in files.splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "test"]):
        subprocess.run(["git", *arguments], cwd=copy, check=True)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", copy], check=True)
    return next(Path("dist").glob("*.whl"))


def install(requirement, name):
    """The dependencies are borrowed from this environment; its editable install of the project is not."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", name], check=True)
    (packages,) = Path(name).glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = ["--no-deps", "--no-build-isolation", "--ignore-installed", "--no-compile"]
    subprocess.run([f"{name}/bin/python", "-m", "pip", "install", *options, requirement], check=True)
    package = packages / "llama31_bench"
    return {str(path.relative_to(package)): content for path, content in snapshot(package).items()}
