"""Time lossmith beside its peers, check that each reached the same optimum, and print ratios and memory.

python benchmarks/run.py [WORD ...]      only the cases whose names contain one of the words
"""

import argparse
import importlib
import importlib.metadata
import platform
import sys
import time
import tracemalloc
import warnings
from pathlib import Path

from harness import CASES, PeerMissing, Timed

PEERS = ("scikit-learn", "glum", "statsmodels", "ondil", "lifelines", "scipy", "numpy", "numba")


def best_time(entrant, seconds):
    """The best of the runs that fit in `seconds`, after one that warms up; a slower entrant gets that one alone."""
    times = []
    while len(times) < 2 or (sum(times[1:]) < seconds and len(times) < 50):
        start = time.perf_counter()
        result = entrant.run()
        times.append(time.perf_counter() - start)
        if isinstance(result, Timed):
            return result.seconds, entrant.score(result.result)
        if times[0] > 5 * seconds:
            break
    return min(times), entrant.score(result)


def peak_bytes(entrant):
    tracemalloc.start()
    entrant.run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def run_case(case, seconds, with_peers):
    race = case.build()
    peak = None
    if race.input_bytes:
        race.ours.run()
        peak = peak_bytes(race.ours)
    ours, our_score = best_time(race.ours, max(seconds, 1))
    memory = f", extra memory {peak / 1e6:,.0f} MB ({peak / race.input_bytes:.2f} of the input)" if peak else ""
    print(f"\n{case.name}\n  {'lossmith':<34}{ours * 1e3:>11,.1f} ms   score {our_score:.10g}{memory}", flush=True)
    ratios, beaten = {}, False
    for name, peer in race.peers.items() if with_peers else ():
        try:
            theirs, score = best_time(peer, seconds)
        except (PeerMissing, ImportError) as reason:
            print(f"  {name:<34}absent: {reason}")
            continue
        gap = (score - our_score) / max(abs(our_score), 1e-300)
        beaten |= gap < -race.tolerance
        counts = gap <= race.tolerance or not race.same_optimum
        if counts:
            ratios[name] = theirs / ours
        verdict = f"{theirs / ours:7.1f}x   score {gap:+.1e}" + ("" if counts else "  (stopped short)")
        print(f"  {name:<34}{theirs * 1e3:>11,.1f} ms {verdict}", flush=True)
    for remark in race.remarks:
        print(f"  {remark}")
    if not ratios:
        return f"| {case.name} | {ours * 1e3:,.1f} | none | | |"
    fastest = min(ratios, key=ratios.get)
    target = f"{case.target:g}x" + ("" if ratios[fastest] >= case.target else ", missed") if case.target else ""
    note = ", a peer scored better" if beaten else ""
    peer = f"{fastest} {ratios[fastest] * ours * 1e3:,.1f}"
    return f"| {case.name} | {ours * 1e3:,.1f} | {peer} | {ratios[fastest]:.1f}x | {target}{note} |"


def versions():
    for name in PEERS:
        try:
            yield f"{name} {importlib.metadata.version(name)}"
        except importlib.metadata.PackageNotFoundError:
            continue


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--seconds", type=float, default=1.0, help="time to spend repeating each entrant")
    parser.add_argument("--alone", action="store_true", help="time lossmith without its peers")
    parser.add_argument("--list", action="store_true", help="name the cases")
    args = parser.parse_args()
    for path in sorted(Path(__file__).with_name("cases").glob("*.py")):
        importlib.import_module(f"cases.{path.stem}")
    chosen = [case for case in CASES if not args.words or any(word in case.name for word in args.words)]
    if args.list or not chosen:
        print("\n".join(case.name for case in CASES))
        return int(not args.list)
    warnings.simplefilter("ignore")
    print(f"{platform.platform()}, Python {platform.python_version()}, {', '.join(versions())}")
    rows = [run_case(case, args.seconds, not args.alone) for case in chosen]
    print("\n| Case | lossmith, ms | Fastest peer, ms | Ratio | Target |\n| --- | --- | --- | --- | --- |")
    print("\n".join(rows))
    return 0


if __name__ == "__main__":
    sys.exit(main())
