"""Render with no display, and stream the pictures into an MP4 or GIF file."""

import ctypes.util
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from ppo_mpi.errors import UsageError, import_extra, spelled
from ppo_mpi.parallel.process import environment_variable
from ppo_mpi.tools.outputs import check_output, output_file

DEFAULT_FPS = 30
# Viewers slow a faster GIF down to a crawl.
_MAX_GIF_FPS = 25
_ENCODINGS = {
    # Players need this pixel format, and it needs even sides.
    "mp4": "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -c:v libx264 -preset veryfast -pix_fmt yuv420p "
    "-movflags +faststart",
    # A palette for each picture: one for the whole file would hold every picture in memory.
    "gif": "-vf fps={fps}:eof_action=pass,split[a][b];[a]palettegen=stats_mode=single[p];"
    "[b][p]paletteuse=new=1:dither=none",
}


def check_video(path: Path) -> str:
    import_extra("imageio_ffmpeg", "viz", spelled("--video"))
    return check_output(path, spelled("--video"), (".mp4", ".gif"))


@contextmanager
def without_display() -> Iterator[None]:
    """Enter it before the environment is imported: MuJoCo picks its renderer then."""
    wanted = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"}
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        # EGL's library is often present with no device behind it; OSMesa always works.
        found = (name.lower() for name in ("OSMesa", "EGL") if ctypes.util.find_library(name))
        wanted["MUJOCO_GL"] = next(found, "disable")
    with ExitStack() as undo:
        for name in wanted.keys() - os.environ.keys():
            undo.enter_context(environment_variable(name, wanted[name]))
        yield


@contextmanager
def video_writer(path: Path, fps: float) -> Iterator[Callable[[Any], None]]:
    """Yields a function that adds one picture."""
    with output_file(path) as partial:
        encoder = _Encoder(partial, check_video(path), fps)
        try:
            yield encoder.add
        finally:
            problem = encoder.finish()
        if problem:
            raise UsageError(f"ffmpeg could not write {path}: {problem}")


class _Encoder:
    def __init__(self, path: Path, kind: str, fps: float) -> None:
        self._path, self._kind, self._fps = path, kind, fps
        self._process: Any = None
        self._shape: tuple[int, ...] = ()

    def add(self, picture: Any) -> None:
        pixels = _as_rgb(picture)
        if self._process is None:
            self._start(pixels.shape)
        if pixels.shape != self._shape:
            raise UsageError(
                f"The environment's pictures change shape, from {self._shape} to {pixels.shape}. "
                "A video needs one size."
            )
        with suppress(BrokenPipeError):  # `finish` gives ffmpeg's own reason
            self._process.stdin.write(pixels.tobytes())

    def finish(self) -> str | None:
        """What went wrong, if anything."""
        if self._process is None:
            return None
        complaint = self._process.communicate()[1].decode(errors="replace").strip()
        status = self._process.returncode
        return (complaint[-400:] or f"it ended with status {status}.") if status else None

    def _start(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        ffmpeg = import_extra("imageio_ffmpeg", "viz", spelled("--video")).get_ffmpeg_exe()
        source = f"-f rawvideo -pix_fmt rgb24 -s {shape[1]}x{shape[0]} -r {self._fps} -i -"
        encoding = _ENCODINGS[self._kind].format(fps=min(self._fps, _MAX_GIF_FPS))
        words = f"-y -loglevel error {source} {encoding} -f {self._kind}".split()
        self._process = subprocess.Popen(
            [ffmpeg, *words, f"file:{self._path}"], stdin=subprocess.PIPE, stderr=subprocess.PIPE
        )


def _as_rgb(picture: Any) -> np.ndarray:
    pixels = np.asarray(picture)
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or pixels.dtype.kind not in "uif":
        got = f"an array of shape {np.shape(picture)}" if pixels.ndim else type(picture).__name__
        raise UsageError(
            f"A video needs pictures, but the environment's render() returned {got}. Let it take "
            'render_mode="rgb_array" and return a [height, width, 3] uint8 array.'
        )
    if pixels.dtype.kind == "f" and pixels.max() <= 1:
        pixels = pixels * 255
    pixels = pixels if pixels.dtype == np.uint8 else pixels.clip(0, 255).astype(np.uint8)
    return pixels.repeat(3, 2) if pixels.shape[2] == 1 else pixels[..., :3]
