"""What is compiled for a run, and what happens when nothing can be."""

import errno
import subprocess
import sys
from pathlib import Path

import numba
import pytest

from ppo_mpi import Trainer, UsageError
from ppo_mpi.kernels import compiler
from ppo_mpi.kernels.compiler import CodeFile, cache_folder
from ppo_mpi.kernels.layers import ACTIVATIONS, standardize
from ppo_mpi.tasks.backends import choose_backend
from tests.support.both_backends import spec_of
from tests.support.runs import TINY, assert_same_run, summary, tiny


def run_in_new_process(before, after=""):
    program = f"import sys\n{before}\nfrom ppo_mpi import Trainer\n"
    program += f"Trainer(out='run', **{TINY | {'quiet': False, 'total_steps': 128}}).fit()\n{after}"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_plain_run_needs_no_torch_and_no_kernel_of_another_network():
    listing = (
        "import gc; from ppo_mpi.kernels.compiler import Kernel\n"
        "print([k.name for k in gc.get_objects() if type(k) is Kernel and 'address' in vars(k)])"
    )
    compiled = run_in_new_process("sys.modules['torch'] = None", listing).splitlines()[-1]
    assert "layers._tanh" in compiled
    for other in "recurrent", "_layer_norm", "elu", "gaussian", "beta", "_kl", "_masked":
        assert other not in compiled


def test_without_numba_a_run_takes_torch_and_says_why():
    said = run_in_new_process("sys.modules['numba'] = None")
    assert "backend torch: the fused kernels could not be compiled (ModuleNotFoundError" in said


def test_a_kernel_that_does_not_compile_sends_auto_to_torch_and_refuses_fused(monkeypatch):
    def broken(*arguments, **options):
        raise KeyError("Unrecognized options")

    monkeypatch.setattr(compiler, "CFunc", broken)
    monkeypatch.delitem(vars(standardize), "address", raising=False)
    tiny("auto", total_steps=128).fit()
    assert summary("auto")["backend"] == "torch"
    with pytest.raises(UsageError, match=r"Unrecognized options.*Use backend='torch'"):
        tiny("fused", backend="fused").fit()


def test_the_cache_is_in_numba_cache_dir_or_else_in_the_users_cache_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "chosen"))
    assert cache_folder([]).parent == tmp_path / "chosen"
    monkeypatch.delenv("NUMBA_CACHE_DIR")
    assert cache_folder([]).parent == tmp_path / "user" / "ppo_mpi"


def test_a_home_that_cannot_be_written_leaves_a_private_cache_that_lasts(monkeypatch, tmp_path):
    (tmp_path / "home").touch()  # a file, since root may write to any folder
    (tmp_path / "runtime").mkdir(mode=0o700)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home" / ".cache"))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path / "runtime"))
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    folder = cache_folder([])
    assert folder.is_dir()
    assert folder.is_relative_to(tmp_path / "runtime")
    assert cache_folder([]) == folder != cache_folder([], constants=1)


def compiled_through(folder, name, factor):
    """The function's value at 1, and whether it had to be compiled."""
    function, misses = numba.njit(lambda x: x * factor), []
    CodeFile(folder, name, True, lambda: misses.append(name)).compile(function, (numba.int64,))
    return function(1), bool(misses)


@pytest.mark.parametrize(
    "damage",
    [
        lambda code, other: b"",
        lambda code, other: code[: len(code) // 2],
        lambda code, other: code.replace(b"\x7fELF", b"\x7fELG"),
        lambda code, other: code[::-1],
        lambda code, other: other,
    ],
    ids=["empty", "truncated", "one byte", "garbage", "swapped"],
)
def test_a_damaged_file_in_the_cache_is_compiled_again_and_mended(tmp_path, damage):
    assert compiled_through(tmp_path, "twice", 2) == (2, True)
    assert compiled_through(tmp_path, "thrice", 3) == (3, True)
    file = tmp_path / "twice.nbc"
    file.write_bytes(damage(file.read_bytes(), (tmp_path / "thrice.nbc").read_bytes()))
    assert [compiled_through(tmp_path, "twice", 2) for _ in range(2)] == [(2, True), (2, False)]


def test_a_cache_that_cannot_be_used_costs_only_the_compilation(tmp_path, monkeypatch):
    def full_disk(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "file").touch()
    for name in "f.nbc", "f.lock":
        (tmp_path / "folders" / name).mkdir(parents=True)
    for variable in "NUMBA_CACHE_DIR", "XDG_RUNTIME_DIR":
        monkeypatch.setenv(variable, str(tmp_path / "file"))
    for folder in tmp_path / "file", tmp_path / "folders", tmp_path / "deleted", cache_folder([]):
        assert compiled_through(folder, "f", 2)[0] == 2
    monkeypatch.setattr(Path, "write_bytes", full_disk)
    assert compiled_through(tmp_path, "f", 2) == (2, True)


def test_a_resume_with_an_emptied_kernel_stays_fused_and_exact(tmp_path, monkeypatch):
    tiny("whole").fit()
    tiny("parts", total_steps=256).fit()
    (cached,) = compiler._kernels_folder().glob(f"{standardize.name}-*.nbc")
    (tmp_path / cached.name).touch()
    monkeypatch.setattr(compiler, "_kernels_folder", lambda: tmp_path)
    monkeypatch.delitem(vars(standardize), "address", raising=False)
    assert Trainer(resume="parts", total_steps=512).fit()["backend"] == "fused"
    assert (tmp_path / cached.name).stat().st_size
    assert_same_run("whole", "parts")


def test_an_activation_that_only_torch_has_takes_torch(monkeypatch):
    monkeypatch.delitem(ACTIVATIONS, "elu")
    assert choose_backend(spec_of("mixed", activation="elu")) == (
        "torch",
        "the fused kernels do not cover activation=elu",
    )


def test_auto_leaves_a_very_wide_layer_to_torch_and_fused_still_takes_it():
    assert choose_backend(spec_of("mixed", hidden=(512, 512)))[0] == "fused"
    assert "1024 × 1024" in choose_backend(spec_of("mixed", hidden=(1024, 1024)))[1]
    assert choose_backend(spec_of("mixed", hidden=(1024, 1024), backend="fused"))[0] == "fused"


@pytest.mark.mpi(min_size=3, max_size=3)
def test_ranks_that_would_take_different_backends_are_refused(comm, shared_path, monkeypatch):
    if comm.rank == 1:
        monkeypatch.setitem(sys.modules, "ppo_mpi.kernels.backend", None)
    with pytest.raises(UsageError, match=r"Rank 1 took the torch backend.*could not be compiled"):
        tiny(shared_path / "run").fit()
