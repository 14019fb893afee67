"""The GPU benchmark's driver: borrowed time on a card must never lose a result."""

import json
import sys

from benchmarks.agenda import work_through

PLENTY = 600


def python(code):
    return [sys.executable, "-c", code]


def printing(**result):
    return python(f"print('chatter'); print({json.dumps(result)!r})")


def results(output):
    return [json.loads(line) for line in output.read_text().splitlines()]


def test_a_failure_costs_no_other_result_and_is_tried_again_last(tmp_path):
    output = tmp_path / "results.jsonl"
    commands = {"crash": python("exit(3)"), "good": printing(rate=1), "part": python("print()")}
    assert work_through(commands, output, PLENTY) == ["crash", "part"]

    mended = {name: printing(rate=2) for name in [*commands, "new"]}
    assert work_through(mended, output, PLENTY) == []
    assert results(output) == [
        {"name": "crash", "error": "exit status 3"},
        {"name": "good", "rate": 1},
        {"name": "part", "error": "its last line is not a result"},
        {"name": "new", "rate": 2},
        {"name": "crash", "rate": 2},
        {"name": "part", "rate": 2},
    ]


def test_running_out_of_time_keeps_what_was_done_and_blocks_nothing(tmp_path):
    output = tmp_path / "results.jsonl"
    commands = {"first": printing(rate=1)}
    work_through(commands, output, PLENTY)
    commands |= {"endless": python("import signal; signal.pause()"), "last": printing(rate=2)}
    assert work_through(commands, output, 0.1) == ["last", "endless"]
    assert results(output) == [
        {"name": "first", "rate": 1},
        {"name": "endless", "error": "not done in 0.1 s"},
    ]
