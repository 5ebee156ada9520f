"""Time lossmith beside its peers, check that each reached the same optimum, and print ratios and memory.

python benchmarks/run.py [WORD ...]      only the cases whose names contain one of the words
"""

import argparse
import contextlib
import importlib
import importlib.metadata
import platform
import signal
import sys
import time
import tracemalloc
import warnings
from pathlib import Path

from harness import CASES, SIZES, OutOfTime, PeerMissing
from results import Result, size_name, tables

PEERS = ("scikit-learn", "glum", "statsmodels", "ondil", "lifelines", "scoringrules", "scipy", "numpy", "numba")
# A peer is stopped once it has taken this many times our time, or the time that would meet the target twice over.
PATIENCE = 10
GROWTH_ROWS = (100_000, 1_000_000)


@contextlib.contextmanager
def time_limit(seconds):
    def stop(*_):
        raise OutOfTime

    signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def best_time(entrant, seconds, limit=0):
    """The best of the runs that fit in `seconds`, after one that warms up, and its score.

    A peer, which has a `limit`, is stopped there, and runs only once if it is slow and imported nothing.
    """
    if entrant.times_itself:
        timed = entrant.run(limit)
        return timed.seconds, entrant.score(timed.result)
    times = []
    while len(times) < 2 or (sum(times[1:]) < seconds and len(times) < 200):
        modules, start = len(sys.modules), time.perf_counter()
        try:
            with time_limit(limit):
                result = entrant.run()
        except OutOfTime:
            if len(sys.modules) == modules:
                raise
            continue  # its time went on imports, which do not count
        times.append(time.perf_counter() - start)
        if limit and times[0] > 5 * seconds and len(sys.modules) == modules:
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
    ours, our_score = best_time(race.ours, seconds)
    peak = peak_bytes(race.ours) if race.input_bytes else None
    memory = f", extra memory {peak / 1e6:,.0f} MB ({peak / race.input_bytes:.2f} of the input)" if peak else ""
    title = case.name + (f", {size_name(case.rows)} rows" if case.rows else "")
    print(f"\n{title}\n  {'lossmith':<34}{ours * 1e3:>11,.2f} ms   score {our_score:.10g}{memory}", flush=True)
    result = Result(case.name, case.rows, case.target, ours)
    limit = max(3.0, max(PATIENCE, 2 * (case.target or 0)) * ours)
    for name, peer in race.peers.items() if with_peers else ():
        try:
            theirs, score = best_time(peer, seconds, limit)
        except (PeerMissing, ImportError) as reason:
            print(f"  {name:<34}absent: {reason}")
            continue
        except OutOfTime:
            print(f"  {name:<34}stopped after {limit * 1e3:,.0f} ms", flush=True)
            result.add_peer(name, limit, stopped=True)
            continue
        except Exception as error:
            print(f"  {name:<34}failed: {type(error).__name__}: {str(error)[:200]}", flush=True)
            continue
        gap = (score - our_score) / max(abs(our_score), 1e-300)
        result.beaten |= bool(gap < -race.tolerance)
        counts = gap <= race.tolerance or not race.same_optimum
        if counts:
            result.add_peer(name, theirs)
        verdict = f"{theirs / ours:7.1f}x   score {gap:+.1e}" + ("" if counts else "  (stopped short)")
        print(f"  {name:<34}{theirs * 1e3:>11,.2f} ms {verdict}", flush=True)
    for remark in race.remarks:
        print(f"  {remark}")
    return result


def print_growth(cases, seconds):
    print("\n| Ten times the rows | Times the time | Times the memory |\n| --- | --- | --- |")
    for case in cases:
        if case.rows == SIZES[-1]:
            entrants = (case.resize(rows).ours for rows in GROWTH_ROWS)
            small, large = ((best_time(entrant, seconds)[0], peak_bytes(entrant)) for entrant in entrants)
            print(f"| {case.name} | {large[0] / small[0]:.1f} | {large[1] / small[1]:.1f} |", flush=True)


def versions():
    for name in PEERS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            yield f"{name} {importlib.metadata.version(name)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--rows", action="append", choices=[size_name(rows) for rows in SIZES], help="only these cells")
    parser.add_argument("--seconds", type=float, default=0.3, help="time to spend repeating each entrant")
    parser.add_argument("--alone", action="store_true", help="time lossmith without its peers")
    parser.add_argument("--growth", action="store_true", help="show what ten times the rows cost, from 100k to 1M")
    parser.add_argument("--results", type=Path, help="keep the results in this file, and tabulate all that it holds")
    parser.add_argument("--list", action="store_true", help="name the cases")
    args = parser.parse_args()
    for path in sorted(Path(__file__).with_name("cases").glob("*.py")):
        importlib.import_module(f"cases.{path.stem}")
    chosen = [case for case in CASES if not args.words or any(word in case.name for word in args.words)]
    chosen = [case for case in chosen if not args.rows or (case.rows and size_name(case.rows) in args.rows)]
    if args.list or not chosen:
        print("\n".join(dict.fromkeys(case.name for case in CASES)))
        return int(not args.list)
    warnings.simplefilter("ignore")
    print(f"{platform.platform()}, Python {platform.python_version()}, {', '.join(versions())}")
    if args.growth:
        print_growth(chosen, args.seconds)
        return 0
    results = []
    for case in chosen:
        results.append(run_case(case, args.seconds, not args.alone))
        if args.results:
            results[-1].append_to(args.results)
    print("\n" + tables(Result.read(args.results) if args.results else results))
    return 0


if __name__ == "__main__":
    sys.exit(main())
