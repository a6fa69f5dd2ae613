"""How everything here is timed, and how it is printed."""

import statistics
import time
import tracemalloc

PAUSE_SECONDS = 0.15  # BLAS's threads spin for a while after a call, and would slow the next runner


def measure_seconds(runner, min_seconds=0.05):
    """One reading: quick calls are repeated until they add up to something measurable."""
    time.sleep(PAUSE_SECONDS)
    calls, started = 0, time.perf_counter()
    while not calls or time.perf_counter() - started < min_seconds:
        runner()
        calls += 1
    return (time.perf_counter() - started) / calls


def time_interleaved(runners, rounds=5, min_seconds=0.05):
    """The median time of each runner. They take turns, after one round that is not counted."""
    timings = {name: [] for name in runners}
    for _ in range(rounds + 1):
        for name, runner in runners.items():
            timings[name].append(measure_seconds(runner, min_seconds))
    return {name: statistics.median(times[1:]) for name, times in timings.items()}


def find_fastest(settings):
    """The name of a peer's fastest setting, from a second call of each."""
    if len(settings) == 1:
        return next(iter(settings))
    times = time_interleaved(settings, rounds=1)
    return min(times, key=times.get)


def measure_peak_bytes(runner):
    """The most that NumPy had allocated at once during a call."""
    tracemalloc.start()
    try:
        runner()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def format_cell(value):
    if isinstance(value, float):
        return (
            f"{value:,.0f}"
            if value >= 1000
            else f"{value:.0e}"
            if 0 < value < 1e-5
            else f"{value:.3g}"
        )
    return "" if value is None else str(value)


def print_table(title, records):
    """Print records as a Markdown table while they are being made, and return them."""
    print(f"\n## {title}\n", flush=True)
    kept = []
    for record in records:
        if not kept:
            print(f"| {' | '.join(record)} |\n|{'---|' * len(record)}")
        print(f"| {' | '.join(map(format_cell, record.values()))} |", flush=True)
        kept.append(record)
    return kept
