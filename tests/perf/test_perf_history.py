import json
from dataclasses import replace
from functools import partial

import pytest
from perf_support import header, result, write

from perf import commits, history
from perf.cli import main
from perf.errors import UsageError
from perf.measure import planning
from perf.records import FORMAT
from perf.suites.planning import distinct


def test_a_result_comes_back_as_it_was_written(tmp_path):
    written = result("a", sweep=("softmax", "width", 64), host_us=0.0, peak_bytes=0, error=0.0)
    write(tmp_path, header(), [written, result("b", "failed")])
    found = history.load([tmp_path])
    assert not found.problems
    assert found.runs[0].header == header()
    assert found.runs[0].of("tfuse") == {"a": written, "b": result("b", "failed")}


def test_parts_join_and_the_later_measurement_counts(tmp_path):
    write(tmp_path, replace(header(hour=2), commit=header().commit[:7], committed=""), [result("a", 200.0)])
    write(tmp_path, header(hour=1), [result("a", "failed"), result("b")])
    (run,) = history.load([tmp_path]).runs
    assert {name: round(each.median_us, -1) for name, each in run.of("tfuse").items()} == {"a": 200, "b": 100}


def test_runs_are_ordered_by_commit_and_not_by_when_they_were_measured(tmp_path):
    for number, hour in enumerate([9, 1, 5]):
        write(tmp_path, header(number, hour=hour), [result("a")])
    assert [run.header.subject for run in history.load([tmp_path]).runs] == ["Change 0", "Change 1", "Change 2"]


def test_devices_and_versions_never_share_a_series(tmp_path):
    for head in (header(0), header(1), header(1, device="NVIDIA H200"), header(1, torch="2.12.0")):
        write(tmp_path, head, [result("a")])
    assert sorted(map(len, history.load([tmp_path]).series().values())) == [1, 1, 2]
    assert len(history.load([tmp_path], "h200").runs) == 1


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "cannot be read"),
        (b"\xff\xfe\x00garbage", "cannot be read"),
        (b"[1]\n", "no format version"),
        (json.dumps({"format": FORMAT + 1}).encode(), f"is in format {FORMAT + 1}"),
        (json.dumps({"format": FORMAT, "commit": "abc"}).encode(), "missing"),
        (json.dumps({**vars(header()), "started": "noon"}).encode(), "noon"),
    ],
)
def test_a_bad_file_is_named_and_the_rest_loads(tmp_path, content, complaint):
    write(tmp_path, header(), [result("a")])
    (tmp_path / "bad.jsonl").write_bytes(content)
    found = history.load([tmp_path])
    assert len(found.runs) == 1
    (problem,) = found.problems
    assert "bad.jsonl" in problem
    assert complaint in problem


@pytest.mark.parametrize(
    "fields",
    [
        {"gpu_us": "fast"},
        {"gpu_us": [float("nan")]},
        {"gpu_us": [0]},
        {"gpu_us": []},
        {"status": "wrong"},
        {"workload": 3},
    ],
)
def test_a_bad_line_costs_only_itself(tmp_path, fields):
    path = write(tmp_path, header(), [result("a"), result("b"), result("c")])
    lines = path.read_text().splitlines()
    lines[2] = json.dumps(json.loads(lines[2]) | fields)
    path.write_text("\n".join(lines))
    found = history.load([tmp_path])
    assert list(found.runs[0].of("tfuse")) == ["a", "c"]
    assert f"{path}:3" in found.problems[0]


def test_a_file_cut_short_keeps_its_whole_lines(tmp_path):
    path = write(tmp_path, header(), [result("a"), result("b")])
    path.write_bytes(path.read_bytes()[:-50])
    found = history.load([tmp_path])
    assert list(found.runs[0].of("tfuse")) == ["a"]
    assert len(found.problems) == 1


def test_runs_are_found_by_name(tmp_path):
    heads = [header(0), header(1), header(1, "again", hour=1)]
    for head in heads:
        write(tmp_path, head, [result("a")])
    found, commit = history.load([tmp_path]), heads[1].commit
    names = [heads[0].commit[:4], commit, f"{commit[:7]}+again", "previous", "latest"]
    assert [heads.index(found.find(name).header) for name in names] == [0, 1, 2, 1, 2]
    with pytest.raises(UsageError, match=heads[0].name):
        found.find("nothing")


def test_a_commit_on_two_devices_is_ambiguous(tmp_path):
    for head in (header(), header(device="NVIDIA H200")):
        write(tmp_path, head, [result("a")])
    with pytest.raises(UsageError, match="--environment"):
        history.load([tmp_path]).find(header().commit)


def test_add_asks_git_for_the_date_and_overwrites_no_results(tmp_path, monkeypatch, capsys):
    known = commits.Commit("abc1234" + "0" * 33, "2025-02-02T00:00:00+00:00", "A subject")
    monkeypatch.setattr(commits, "look_up", {"abc1234": known}.get)
    bare = replace(header(), commit="abc1234", committed="", subject="")
    path = write(tmp_path / "away", bare, [result("a")])
    command = ["add", str(path.parent), "--history", str(tmp_path / "home")]
    assert main(command) == main(command) == 0
    (run,) = history.load([tmp_path / "home"]).runs
    assert (run.header.commit, run.header.committed, run.header.subject) == (known.sha, known.date, known.subject)

    write(tmp_path / "other", bare, [result("b")]).replace(path)
    assert main(command) == 2
    assert "holds other results" in capsys.readouterr().err
    assert history.load([tmp_path / "home"]).runs == [run]


def test_planning_is_measured_and_kept_apart_from_the_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(planning.GRAPHS, ("few", 6), partial(distinct, 6))
    monkeypatch.setattr(planning, "measurements", lambda jobs: [planning.measure(("few", 6))])
    assert main(["planning", "--out", str(tmp_path), "--commit", "abcdef0"]) == 0
    found = history.load([tmp_path])
    [[measured]] = [run.plannings for run in found.planned]
    assert (found.runs, found.problems, measured.size) == ([], [], 6)
    assert measured.launches > 0
    assert "few" in capsys.readouterr().out
