"""Find each peer's fastest setting, and remember it for this machine and these versions."""

import json
import sys
from dataclasses import asdict

from benchmarks.speed.comparisons import REJAX, RLTOOLS, SB3, Peer
from benchmarks.speed.launch import CACHE, measure_peer
from benchmarks.speed.machine import versions
from benchmarks.speed.workloads import CORES

Setting = dict[str, str | int]

_FILE = CACHE / "probes.json"
_THREADS = range(1, CORES + 1)
_CANDIDATES: dict[str, list[Setting]] = {
    SB3: [{"threads": n, "vector": v} for v in ("DummyVecEnv", "SubprocVecEnv") for n in _THREADS],
    REJAX: [{"threads": n} for n in _THREADS],
    RLTOOLS: [{"blas": "mkl"}, {"blas": "none"}],
}
# On two Zen 3 cores the probe has picked the first candidate, and for these the second.
_SECOND_WON = {("wide", SB3), ("wide", REJAX), ("pong", SB3), ("minatar", SB3)}


def best_setting(peer: Peer, machine: str, *, probe: str) -> Setting:
    candidates = _CANDIDATES.get(peer.label)
    if candidates is None:
        return {}
    if probe == "never":
        return candidates[(peer.workload.name, peer.label) in _SECOND_WON]
    key = json.dumps([machine, versions(peer.label), asdict(peer.workload), candidates])
    probes = json.loads(_FILE.read_text()) if _FILE.exists() else {}
    if probe == "again" or key not in probes:
        probes[key] = [_try(peer, setting) for setting in candidates]
        CACHE.mkdir(parents=True, exist_ok=True)
        draft = _FILE.with_suffix(".tmp")
        draft.write_text(json.dumps(probes, indent=1))
        draft.replace(_FILE)
    return max(probes[key], key=lambda trial: trial["rate"])["setting"]


def _try(peer: Peer, setting: Setting) -> dict[str, object]:
    rate = measure_peer(peer, setting).rate
    print(f"probe {peer.workload.name}: {peer.label} {setting}: {rate:,.0f}/s", file=sys.stderr)
    return {"setting": setting, "rate": rate}
