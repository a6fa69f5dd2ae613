"""Parse what a command printed."""

import io
import json

import pandas as pd


def parse_json(result):
    def reject_constant(name):
        raise AssertionError(f"{name} is not JSON")

    return json.loads(result.out, parse_constant=reject_constant)


def parse_csv(result):
    return pd.read_csv(io.StringIO(result.out))
