"""A decode step and a training pass keep to the ledger's targets, at real shapes, on both stand-ins."""

from stand_ins.ledger import training
from stand_ins.ledger.cases import CASES
from stand_ins.ledger.rows import columns_of

# Targets that are missed, each with the most that any layout counts instead.
# The vendor's op only finds where to truncate, and plain ops do the rest.
MISSED_ON_ASCEND = {("L5", "with top-p"): 11, ("L5", "with top-p and top-k"): 11}
# CANN 9.1's recurrent op takes no fp32 state, and the convolution is made of plain ops.
MISSED_BY_ASCENDS_HYBRID = {
    ("L2", "of a DeltaNet mixer"): 47,
    ("L4", "over the floor"): 1.33,
    ("L4", "of convolution windows"): 9,
}


def misses_of(stand_in, cases):
    """By case."""
    misses = {}
    for case, column in columns_of(stand_in, cases).items():
        assert not [line for line in column.warnings if not line.startswith("kernel ")]
        missed = (
            (row, count) for row, count in column.counts.items() if not row.is_met(stand_in.device, count)
        )
        misses[case] = {(row.label, row.title): round(count, 2) for row, count in missed}
    return misses


def test_cuda_meets_every_target(cuda):
    assert misses_of(cuda, CASES) == {case: {} for case in CASES}


def test_ascend_misses_only_the_known_targets(npu):
    for case, misses in misses_of(npu, [case for case in CASES if case.ranks <= 2]).items():
        known = MISSED_ON_ASCEND | (MISSED_BY_ASCENDS_HYBRID if case.is_hybrid else {})
        assert misses.keys() == known.keys(), case
        assert all(misses[row] <= known[row] for row in known), (case, misses)


def check_training(stand_in):
    passes = training.passes_of(stand_in, training.TRAININGS)
    for job, one in passes.items():
        for row in training.ROWS:
            count, target = row.count(one), row.target(stand_in.device, job)
            assert None in (count, target) or count <= target, (job, row.title, count)
    assert passes[training.TRAININGS[0]].delta_rule_launches() > 6
    one_sample, many_samples, fewer_experts, _ = (one.launches() for one in passes.values())
    assert many_samples <= one_sample == fewer_experts


def test_a_training_pass_meets_every_target_on_cuda(cuda):
    check_training(cuda)


def test_a_training_pass_meets_every_target_on_ascend(npu):
    check_training(npu)
