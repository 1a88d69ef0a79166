"""Prints what one decode step asks of each device, beside the targets. A * marks a count that misses its own.

The step has 256 sequences of 2,048 tokens, in bf16, with default options. A few layers of each model run, at
their real shapes, and stand for all.
"""

import argparse
import tempfile

from stand_ins.ascend.stand_in import AscendStandIn
from stand_ins.cuda.stand_in import CudaStandIn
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


def print_calls(title, calls):
    print(f"\n{title}: launches, and MB read and written")
    for call in calls:
        if call.launches or call.bytes:
            sizes = f"{sum(call.read) / 1e6:10.1f} {sum(call.written) / 1e6:10.1f}"
            print(f"{call.launches:4} {sizes}  {call.name} {call.shapes or ''}")


def main():
    parser = argparse.ArgumentParser("make ledger", description=__doc__)
    parser.add_argument("--only", choices=TABLES, help="one of the tables")
    parser.add_argument("--most-ranks", type=int, default=4, help="leave out larger layouts")
    parser.add_argument("--calls", action="store_true", help="also list each step's calls")
    args = parser.parse_args()
    for name in [args.only] if args.only else TABLES:
        kind, cases, settings = TABLES[name]
        if reason := kind.why_unavailable():
            print(f"\n{name}: {reason}")
            continue
        cases = [case for case in cases if case.ranks <= args.most_ranks]
        with tempfile.TemporaryDirectory() as folder:
            columns = columns_of(kind(folder), cases, variables={"ONEFOLD_CACHE": folder}, **settings)
        print_table(name, kind.device, columns)
        for case, column in columns.items() if args.calls else ():
            print_calls(case, column.steps["plain"].calls)
            print_calls(f"{case}, drawing with top-p", column.steps["top-p"].head)


if __name__ == "__main__":
    main()
