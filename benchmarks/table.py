"""Prints the results of a race."""

import statistics

from race import Entry, check_losses


def speed_ratio(ours: Entry, theirs: Entry) -> float:
    """The median over rounds, in which drift of the machine hits both alike."""
    return statistics.median(other / own for own, other in zip(ours.seconds, theirs.seconds, strict=False))


def show(entries: list[Entry], tokens: int, flops_per_token: int) -> bool:
    """Ratios are those of the first entry. Returns whether our entries ran, a peer judged them, and all agree."""
    judge, ours = check_losses(entries), entries[0]
    print(f"{'':40}{'step, s':>9}{'tokens/s':>10}{'TFLOP/s':>10}{'peak GiB':>10}{'start, s':>10}{'our speed':>11}")
    for entry in entries:
        row = f"{entry.label:40}"
        if entry.seconds:
            rate = tokens / entry.median
            ratio = f"{speed_ratio(ours, entry):.2f} ×" if ours.counts and entry.counts else ""
            row += f"{entry.median:9.3f}{rate:10,.0f}{rate * flops_per_token / 1e12:10.4g}"
            row += f"{entry.peak_gib:10.2f}{entry.start_seconds:10.1f}{ratio:>11}"
        notes = {"skipped": entry.skipped, "failed": entry.failure, "WRONG": entry.wrong}
        print(row + "".join(f"  {word}: {note}" for word, note in notes.items() if note))
    agreeing = [entry for entry in entries if entry.counts and entry is not judge]
    if judge:
        print(f"Entries whose losses agree with those of {judge.label}: {len(agreeing)}", flush=True)
    else:
        print("The losses are UNCHECKED, since no peer ran.", flush=True)
    own_failure = any(entry.failure for entry in entries if entry.kind == "ours")
    return bool(judge) and ours.counts and not own_failure and not any(entry.wrong for entry in entries)


def show_lead(ours: Entry, entries: list[Entry], target: float) -> None:
    peers = [entry for entry in entries if entry.kind != "ours" and entry.counts]
    if ours.counts and peers:
        fastest = min(peers, key=lambda peer: speed_ratio(ours, peer))
        show_figure(
            f"Our speed over the fastest peer ({fastest.label})", speed_ratio(ours, fastest), "{:.2f} ×", target
        )
    else:
        print("Our speed over the fastest peer: not measured")


def show_figure(name: str, value: float, form: str, target: float, at_most: bool = False) -> None:
    met = value <= target if at_most else value >= target
    bound = f"{'at most' if at_most else 'at least'} {form.format(target)}"
    print(f"{name}: {form.format(value)} (target {bound}: {'met' if met else 'missed'})", flush=True)
