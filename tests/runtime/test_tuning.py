"""The profile, the choice of a crossover, and the command line."""

import json
import warnings
from pathlib import Path

import pytest

import fastk as fk
from fastk.cli import machine
from fastk.cli.commands import main
from fastk.cli.machine import PROBES, Curve, Point
from fastk.runtime import profile, threads
from tests import processes

FIXTURE = Path(__file__).parent.parent / "fixtures" / "profile_version_1.json"


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTK_PROFILE", str(tmp_path / "profile.json"))
    profile.stored.cache_clear()
    yield tmp_path / "profile.json"
    profile.stored.cache_clear()
    threads.settings_changed()


def workload():
    kernel = fk.CpuAbsKernel()
    kernel.configure(fk.TensorInfo(10**6, "float32"))
    return kernel.get_mws(fk.CPUInfo.get(), 2)


def test_version_1_opens():
    assert profile.read(FIXTURE) == {"Example CPU | 2 | omp": profile.Settings({"float": 5000}, {"float": 3e7})}


def test_get_mws_follows_the_profile_and_other_entries_stay(path):
    path.write_bytes(FIXTURE.read_bytes())
    sizes = []
    for cost in 1e4, 1e5:
        profile.write(profile.key(2), profile.Settings({"float": cost}))
        sizes.append(workload())
    assert sizes[1] == pytest.approx(10 * sizes[0], abs=10)
    assert profile.read(FIXTURE).items() <= profile.read(path).items()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_profile_that_an_editor_saved(path, encoding):
    path.write_text(FIXTURE.read_text(), encoding, newline="\r\n")
    assert profile.read(path) == profile.read(FIXTURE)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[1]",
        '{"version": 1, "mach',
        '{"version": 2, "machines": {}}',
        FIXTURE.read_text(),
        FIXTURE.read_text().replace("5000", "-1"),
    ],
    ids=["empty", "list", "truncated", "newer", "foreign", "negative"],
)
def test_an_unusable_profile_gives_one_warning_and_the_defaults(path, text):
    default = workload()
    path.write_text(text)
    profile.stored.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert workload() == workload() == default
    assert len(caught) == 1 and str(path) in str(caught[0].message)


@pytest.mark.parametrize(
    ("gains", "first"), [([0.5, 9, 0.6, 0.7, 1.2, 1.5, 0.2, 1.8, 1.9], 4), ([0.5, 0.9, 1.01, 1.0], None), ([1.5, 2], 0)]
)
def test_a_stray_sample_does_not_move_the_crossover(gains, first):
    crossover = Curve("float", "thread_cost", [Point(at, at, gain) for at, gain in enumerate(gains)]).crossover
    assert (crossover and crossover.elements) == first


@pytest.mark.parametrize("text", [FIXTURE.read_text().replace("5000", "5000,"), '{"version": 2}', "my notes"])
def test_a_profile_that_cannot_be_read_is_never_replaced(path, capsys, text):
    path.write_text(text)
    with pytest.raises(SystemExit, match="1"):
        main(["tune"])
    with pytest.raises(fk.ValidationError):
        profile.write("any", profile.Settings())
    assert path.read_text() == text and "is left as it is" in capsys.readouterr().err


def test_tuning_keeps_what_a_user_added(path):
    path.write_text(json.dumps(json.loads(FIXTURE.read_text()) | {"note": "the build servers"}))
    profile.write("another", profile.Settings())
    assert json.loads(path.read_text())["note"] == "the build servers"


def test_a_busy_machine_is_not_tuned(path, capsys):
    with processes.busy(), pytest.raises(SystemExit, match="1"):
        main(["tune"])
    assert not path.exists() and "busy, so nothing was saved" in capsys.readouterr().err


def test_threads_that_never_paid_are_not_ruled_out():
    assert machine.settings_of([Curve("float", "thread_cost", [Point(1, 1, 0.5)])]).thread_cost == {}


def test_info(path, capsys):
    main(["info"])
    output = capsys.readouterr().out
    assert all(
        text in output for text in (fk.CPUInfo.get().model, "vector width", threads.threading_layer(), "defaults")
    )


@pytest.mark.full
def test_tune(path, capsys, monkeypatch):
    monkeypatch.setattr(machine, "_share_of_cpus", lambda count: 1)  # Other tests run beside this one.
    main(["tune", "--threads", "2", "--plot", str(path.with_suffix(".png"))])
    main(["info"])
    fk.set_num_threads(None)
    assert json.loads(path.read_text())["machines"][profile.key(2)]["thread_cost"].keys() <= PROBES.keys()
    assert path.with_suffix(".png").stat().st_size and "defaults" not in capsys.readouterr().out
