"""Shapes drawn at random, beside rejax: python -m experiments.benchmarks.shapes"""

import argparse

from experiments.benchmarks import peer, profile, workloads
from experiments.benchmarks.hardware import describe_hardware, in_own_process, record
from experiments.benchmarks.speed import add_shared_flags, race


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    # Seeds below 100 are for tuning. Whoever tunes on a reported one moves this on.
    parser.add_argument("--seeds", nargs="+", type=int, default=range(200, 212))
    add_shared_flags(parser, repeats=5)
    given = parser.parse_args()
    peer.install(given.peer)
    hardware = describe_hardware()
    names, peak = ["command", "rejax"], in_own_process(profile.__name__, "peak_gigaflops")
    for seed in given.seeds:
        work = workloads.drawn(seed)
        result = race(work, names, given.peer, given.repeats, at_once=hardware["cores"])
        record("shapes", str(seed), result | {"peak_gigaflops": peak}, given.out)
        speeds = {name: result[name]["steps_per_second"] for name in names if name in result}
        print(seed, tuple(work), speeds, flush=True)


if __name__ == "__main__":
    main()
