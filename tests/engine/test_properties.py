"""Random problems against the textbook algorithm. GPU_PPLS_TEST_CASES sets their number."""

import os
from functools import partial

import gpu_ppls
from tests.engine.random_problems import compute_error, draw_case

CASE_COUNT = int(os.environ.get("GPU_PPLS_TEST_CASES", 400))


def test_random_problems_match_the_textbook(device):
    errors = {}
    for seed in range(CASE_COUNT // 10 if device == "cuda" else CASE_COUNT):
        options = {"method": ("auto", "stream", "deflate", "auto")[seed % 4], "device": device}
        runs = (partial(run, **options) for run in (gpu_ppls.fit, gpu_ppls.cross_validate))
        errors[seed] = compute_error(draw_case(seed), *runs)
    assert {seed: error for seed, error in errors.items() if not error < 1e-6} == {}
