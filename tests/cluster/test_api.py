"""Faults and traffic among three ranks, through the Python API."""

from collections import Counter

import pytest

from tests.cluster.batch import RANKS, launch
from tests.conftest import REAL_GPU

stand_in = pytest.mark.skipif(REAL_GPU, reason="it reads the stand-in's counters")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return launch("tests.cluster.api_cases", tmp_path_factory.mktemp("api"))


def common_error(outcomes, case, kind):
    """The message that all ranks raised. They must have gone on to a sound fit."""
    first = outcomes[case][0]
    assert [(o["raised"], o["message"]) for o in outcomes[case]] == [
        (kind, first["message"])
    ] * RANKS
    assert max(outcomes[f"after {case}"]) < 1e-12
    return first["message"]


@pytest.mark.parametrize("rank", range(RANKS))
@pytest.mark.parametrize(("value", "word"), [("NaN", "NaN"), ("infinity", "infinite")])
def test_a_bad_value_is_named_with_its_rank(outcomes, value, word, rank):
    message = common_error(outcomes, f"{value} on {rank}", "InputError")
    assert message.startswith(f"rank {rank}: ")
    assert message.endswith(word)


STEPS = ("in moments", "in rounds", "in the last round", "in folds", "for a buffer", "to unpack")


@pytest.mark.parametrize(
    ("step", "rank"),
    [
        *((step, rank) for step in STEPS for rank in range(RANKS)),
        ("in the loop", 0),
        ("to pack", 0),
        ("to receive", 2),
    ],
)
def test_exhausted_memory_is_named_with_its_rank(outcomes, step, rank):
    message = common_error(outcomes, f"memory {step} on {rank}", "CapacityError")
    assert message.startswith(f"rank {rank}: out of memory")


@pytest.mark.parametrize(
    ("case", "kind", "expected"),
    [
        ("columns", "InputError", "columns of X: 12 on rank 0, 11 on rank 2"),
        ("factors", "InputError", "n_components: 5 on rank 0, 4 on rank 1"),
        ("scale", "InputError", "scale: 'none' on rank 0, 'x' on rank 2"),
        ("a short y", "InputError", "rank 1: "),
        ("unportable", "RuntimeError", "Unportable: code 7"),
        ("translated", "OSError", "the disk is gone"),
        ("out of step", "SetupError", "the ranks are out of step"),
    ],
)
def test_every_rank_raises_the_same_error(outcomes, case, kind, expected):
    assert expected in common_error(outcomes, case, kind)


def test_a_value_that_cannot_be_sent_stops_all_ranks(outcomes):
    kind = outcomes["unpicklable"][1]["raised"]
    assert "local object" in common_error(outcomes, "unpicklable", kind) or kind == "PicklingError"


def test_a_bug_comes_with_its_rank_and_traceback(outcomes):
    common_error(outcomes, "a bug", "KeyError")
    where, traceback = outcomes["a bug"][0]["notes"]
    assert where == "on rank 2"
    assert "in throw" in traceback


@pytest.mark.parametrize("method", ["deflate", "gram"])
def test_what_cannot_fit_on_one_rank_is_refused_before_x_is_read(outcomes, method):
    message = common_error(outcomes, method, "CapacityError")
    assert message.startswith(f"method {method} needs ")
    assert "MB on rank 2" in message
    assert "use method auto or stream" in message


def test_a_failed_rank_cuts_the_others_pass_short(outcomes):
    for blocks, message in outcomes["long pass"]:
        assert blocks < 60_000
        assert message == "rank 1: a bad block"


def test_large_values_travel_in_pieces(outcomes):
    assert outcomes["pieces"] == [[[0, True], [1, True], [2, True]], [], []]


@pytest.mark.parametrize(("method", "round_trips"), [("stream", 1), ("deflate", 1), ("gram", 0)])
def test_traffic_per_factor_is_the_same_at_ten_times_the_rows(outcomes, method, round_trips):
    more_factors, m = 4, 40
    for sizes in outcomes[f"traffic of {method}"]:
        at_n, at_10n = (Counter(more) - Counter(fewer) for fewer, more in sizes)
        assert at_n == at_10n
        calls = Counter({name: count for name, count in at_n.items() if "bytes" not in name})
        assert calls == Counter(Bcast=more_factors * round_trips, Reduce=more_factors * round_trips)
        numbers = round_trips * (2 * m + 2) + 8  # the last few are for the limits of Q
        assert at_n["Reduce bytes"] <= more_factors * 8 * numbers


@stand_in
@pytest.mark.parametrize("case", ["staged", "partly aware", "direct"])
def test_cuda_arrays_go_through_pinned_memory_unless_every_rank_takes_them(outcomes, case):
    for outcome in outcomes[case]:
        assert outcome["distance"] < 1e-12
        assert outcome["device_buffers"] == (case == "direct")
        assert outcome["pinned"] == [case != "direct"]


@stand_in
def test_ranks_that_share_a_cuda_gpu_are_reported(outcomes):
    for outcome in outcomes["staged"]:
        assert outcome["devices"] == ["cuda:0", "cuda:1", "cuda:0"]
        (note,) = outcome["notes"]
        assert note.startswith("ranks 0, 2 share the GPU ")


@stand_in
def test_exhausted_memory_on_a_cuda_rank_stops_all(outcomes):
    assert common_error(outcomes, "GPU's memory", "CapacityError").startswith("rank 1: ")
