"""What NVIDIA's driver says of this host, and whether a build of torch can use it."""

import subprocess
from contextlib import suppress

# The oldest driver that runs each major version of CUDA.
_LEAST_DRIVER = {"11": 450, "12": 525, "13": 580}


def gpu_drivers() -> tuple[str, ...]:
    """The driver's version, once for each GPU that it lists."""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
        return tuple(listing.stdout.split())
    return ()


def why_no_gpu(cuda: str | None, drivers: tuple[str, ...]) -> tuple[str, str]:
    """Why a torch that was built for this CUDA version finds no GPU, and the remedy."""
    major = drivers[0].partition(".")[0] if drivers else ""
    driver = int(major) if major.isdecimal() else None
    build = "cu126" if driver and driver < _LEAST_DRIVER["13"] else "cu130"
    remedy = f"Install a CUDA build that suits the driver: TORCH={build} scripts/setup."
    if driver and driver < _LEAST_DRIVER["12"]:
        remedy = f"Have the driver updated, to {_LEAST_DRIVER['12']} at least."
    if not cuda:
        return "is a build without CUDA", remedy
    needed = _LEAST_DRIVER.get(cuda.partition(".")[0], 0)
    if driver and driver < needed:
        cause = f"is built for CUDA {cuda}, and NVIDIA driver {drivers[0]} is too old for that"
        return f"{cause}: it needs {needed} or later", remedy
    return "finds no GPU", "Check CUDA_VISIBLE_DEVICES, and that the job was given a GPU."
