"""Vendor packages that only tests use, each in its own environment under .cache/."""

import fcntl
import platform
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import pytest

from tests.support import REPOSITORY
from tests.support.processes import require_program, run_to_success

CACHE = REPOSITORY / ".cache" / "vendor"

# The package and only what its cluster client imports, which spares 300 MB of numerics.
CEREBRAS_APPLIANCE = (
    "cerebras-appliance==2.10.0",
    "grpcio==1.51.1",
    "grpcio-tools==1.51.1",
    "packaging==25.0",
    "protobuf==4.21.12",
    "psutil==7.1.3",
    "PyJWT==2.15.1",
)


def cerebras_appliance_python() -> Path:
    """An interpreter that can import `cerebras.appliance`."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("the package cerebras-appliance is published only for Linux on x86-64")
    # Its wheel is tagged for Python 3.11 alone.
    if sys.version_info[:2] == (3, 11):
        python = sys.executable
    else:
        python = require_program("python3.11", package="python3.11-venv")
    return _environment("cerebras-appliance", python, CEREBRAS_APPLIANCE)


def _environment(name: str, base_python: str, requirements: Sequence[str]) -> Path:
    directory = CACHE / name
    python, receipt = directory / "bin" / "python", directory / "installed.txt"
    wanted = "\n".join(requirements)
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Parallel test workers share the folder.
        if python.exists() and receipt.exists() and receipt.read_text() == wanted:
            return python
        run_to_success(base_python, "-m", "venv", "--clear", directory)
        install = [python, "-m", "pip", "install", "--quiet", "--no-deps", *requirements]
        result = subprocess.run(install, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            pytest.skip(f"the package {name} could not be installed: {result.stderr[-500:]}")
        receipt.write_text(wanted)
    return python


# Without torch, which its import needs and its read calls do not. That spares 5 GB.
CORTEX_TRAINING = (
    "cortex-training==0.0.3",
    "certifi",
    "charset-normalizer",
    "idna",
    "requests==2.34.2",
    "tenacity==9.2.1",
    "urllib3",
)


def cortex_training_python() -> Path:
    """An interpreter that can import `cortex_training`, given stubs of torch and safetensors."""
    return _environment("cortex-training", sys.executable, CORTEX_TRAINING)


MODELARTS_SDK = (
    "huaweicloudsdkmodelarts==3.1.219",
    "huaweicloudsdkcore==3.1.219",
    "certifi",
    "charset-normalizer",
    "defusedxml==0.7.1",
    "idna",
    "pyasn1==0.6.3",
    "pymongo==4.18.2",
    "PyYAML==6.0.5",
    "requests==2.34.2",
    "requests-toolbelt==1.0.0",
    "simplejson==4.3.0",
    "six==1.17.0",
    "urllib3",
)


def modelarts_sdk_python() -> Path:
    """An interpreter that can import `huaweicloudsdkmodelarts`."""
    return _environment("modelarts-sdk", sys.executable, MODELARTS_SDK)
