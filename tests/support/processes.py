"""Find and watch the ranks of a job that a test started."""

import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path


def ranks_of(launcher, any_program=False):
    """The process ids of the Python processes that descend from `launcher`."""
    table, family = _table(), [launcher.pid]
    for parent in family:
        family += [pid for pid, (above, _) in table.items() if above == parent]
    return [pid for pid in family[1:] if any_program or "python" in table[pid][1]]


def shared_memory_of(pids):
    """MPICH's files in memory, which it removes only when a job ends in order."""
    found = set()
    for pid in pids:
        with suppress(OSError):
            found |= set(re.findall(r"/dev/shm/mpich\w+", Path(f"/proc/{pid}/maps").read_text()))
    return list(map(Path, found))


def all_gone(pids):
    return not _table().keys() & set(pids)


def wait_until(condition, seconds=120, pause=0.02):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"Waited {seconds} s in vain for {condition}."
        time.sleep(pause)


def _table():
    """Each live process's parent and program."""
    text = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid=,stat=,args="], text=True)
    entries = (line.split() for line in text.splitlines())
    return {int(e[0]): (int(e[1]), e[3]) for e in entries if len(e) > 3 and e[2][0] != "Z"}
