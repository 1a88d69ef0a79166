"""Prints what a decode step and a training pass ask of each device. A * marks a count that misses its target.

Both are in bf16, at the models' real shapes. The step has 256 sequences of 2,048 tokens and default options,
and a few layers stand for all. The pass has 8,192 tokens and four layers.
"""

import argparse
import tempfile
from collections import Counter

from stand_ins.ascend.stand_in import AscendStandIn
from stand_ins.cuda.stand_in import CudaStandIn
from stand_ins.ledger import training
from stand_ins.ledger.cases import CASES
from stand_ins.ledger.rows import ROWS, columns_of

# CANN 9.1's recurrent op takes no fp32 state. The last table shows what a release that does would give.
TABLES = {
    "cuda": (CudaStandIn, CASES, {}),
    "ascend": (AscendStandIn, CASES, {}),
    "ascend-fp32-states": (AscendStandIn, [CASES[2]], {"allows": ["fp32_states"]}),
}


def text_of(count):
    return "" if count is None else f"{round(count, 2):,g}"


def print_table(name, device, columns):
    print(f"\n| | {name} | Target | {' | '.join(map(str, columns))} |\n{'|---' * (3 + len(columns))}|")
    for row in ROWS:
        if row.label == "L9" and device != "npu":
            continue
        counts = (column.counts[row] for column in columns.values())
        cells = (text_of(count) + ("" if row.is_met(device, count) else " *") for count in counts)
        print(f"| {row.label} | {row.title} | {text_of(row.target(device))} | {' | '.join(cells)} |")
    for warning in sorted({warning for column in columns.values() for warning in column.warnings}):
        print(f"\n{warning}")


def print_training(device, passes):
    titles = " | ".join(map(str, passes))
    print(f"\n| | Training on {device} | Before: 1 x 8,192 | {titles} |\n{'|---' * (3 + len(passes))}|")
    for row, before in zip(training.ROWS, training.BEFORE[device], strict=True):
        cells = []
        for job, one in passes.items():
            count, target = row.count(one), row.target(device, job)
            cells.append(text_of(count) + (" *" if None not in (count, target) and count > target else ""))
        print(f"| {row.label} | {row.title} | {text_of(before)} | {' | '.join(cells)} |")


def print_totals(title, calls):
    print(f"\n{title}: launches, and GB moved")
    launches, moved = Counter(), Counter()
    for call in calls:
        launches[call.name] += call.launches
        moved[call.name] += call.bytes
    for name, size in moved.most_common():
        if launches[name]:
            print(f"{launches[name]:6} {size / 1e9:8.2f}  {name}")


def print_calls(title, calls):
    print(f"\n{title}: launches, and MB read and written")
    for call in calls:
        if call.launches or call.bytes:
            sizes = f"{sum(call.read) / 1e6:10.1f} {sum(call.written) / 1e6:10.1f}"
            print(f"{call.launches:4} {sizes}  {call.name} {call.shapes or ''}")


def show_decoding(name, stand_in, cases, settings, args):
    columns = columns_of(stand_in, [case for case in cases if case.ranks <= args.most_ranks], **settings)
    print_table(name, stand_in.device, columns)
    for case, column in columns.items() if args.calls else ():
        print_calls(case, column.steps["plain"].calls)
        print_calls(f"{case}, drawing with top-p", column.steps["top-p"].head)


def show_training(stand_in, settings, args):
    jobs = [job for job in training.TRAININGS if job.tensor <= args.most_ranks]
    passes = training.passes_of(stand_in, jobs, **settings)
    print_training(stand_in.device, passes)
    for job, one in passes.items() if args.calls else ():
        print_totals(job, one.calls)


def main():
    parser = argparse.ArgumentParser("make ledger", description=__doc__)
    parser.add_argument("--only", choices=TABLES, help="one of the tables")
    parser.add_argument("work", nargs="?", choices=["decode", "training"], help="leave out the other")
    parser.add_argument("--most-ranks", type=int, default=4, help="leave out larger layouts")
    parser.add_argument("--calls", action="store_true", help="also list each step's calls")
    args = parser.parse_args()
    for name in [args.only] if args.only else TABLES:
        kind, cases, settings = TABLES[name]
        if reason := kind.why_unavailable():
            print(f"\n{name}: {reason}")
            continue
        with tempfile.TemporaryDirectory() as folder:
            settings = settings | {"variables": {"ONEFOLD_CACHE": folder}}
            if args.work != "training":
                show_decoding(name, kind(folder), cases, settings, args)
            if args.work != "decode" and cases is CASES:
                show_training(kind(folder), settings, args)


if __name__ == "__main__":
    main()
