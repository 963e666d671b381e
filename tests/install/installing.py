"""What the checks of installing share. They start from the folder that `make package` builds."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("SPMUL_BUILD", ROOT / "build/release"))
CONSUMER = Path(__file__).with_name("consumer")
CONSUMER_OUTPUT = "0 0 3 4\n"
CMAKE = shutil.which("cmake", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")


def run(*command, cwd=None, status=0, **variables):
    """Gives stdout and stderr together. Nothing of the checkout is on a search path."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env={name: str(value) for name, value in environment.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == status, done.stdout
    return done.stdout


def run_consumer(folder, language, *defines):
    source = shutil.copytree(CONSUMER, folder / "source")
    run(CMAKE, "-S", source, "-B", folder / "build", f"-DLANGUAGE={language}", *defines)
    run(CMAKE, "--build", folder / "build", "--target", "consumer")
    return run(folder / "build/consumer")


def install(folder, requirement, **variables):
    """Gives a function that runs the installed command."""
    run(sys.executable, "-m", "venv", folder / "env")
    run(folder / "env/bin/pip", "install", requirement, cwd=folder, **variables)
    return lambda *arguments, **options: run(folder / "env/bin/spmul", *arguments, cwd=folder, COLUMNS=200, **options)


def assert_demo_runs(spmul):
    output = spmul("demo")
    assert "mlp.c_fc" in output and "compressed" in output
    assert "PyTorch is missing" in output and "spmul[torch]" in output
