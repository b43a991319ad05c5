"""Runs are alike by what they recorded, and never by a name alone."""

import pytest
from folders import scored

import purejaxppo as pj
from purejaxppo import cli
from purejaxppo.runs.directory import RunDirectory


def recorded(folder, scores, fingerprints, **settings):
    """A run whose manifest has these settings. Without fingerprints, it is an older release's."""
    directory = RunDirectory(scored(folder, scores))
    directory.manifest["experiment"] |= settings
    directory.manifest.pop("records", None)
    if fingerprints is not None:
        own = {"env": {"name": "CartPole-v1"}} | fingerprints
        directory.manifest["records"] = [{"members": [0, 1, 2], "fingerprints": own}]
    directory.save_manifest()


def code(name, digest, **more):
    return {"name": name, "code": {f"{name}.step": digest}, **more}


def test_an_edited_reward_makes_another_task_and_a_moved_file_does_not(tmp_path):
    recorded(tmp_path / "a", [1, 2, 3], {"env": code("E", "old")}, env="/x/e.py:E")
    recorded(tmp_path / "b", [91, 92, 93], {"env": code("E", "new")}, env="/x/e.py:E")
    recorded(tmp_path / "c", [4, 5, 6], {"env": code("E", "old")}, env="/moved/f.py:E")
    recorded(tmp_path / "d", [7, 8, 9], {"env": code("E", "old")}, env="<object: E>")
    table = pj.compare(tmp_path, env="E").table()
    assert dict(zip(table.run, table.environment, strict=True)) == {
        "a": "E",
        "b": "E (version 2)",
        "c": "E",
        "d": "E",
    }
    assert table.attrs["notes"] == [
        "“E (version 2)” in the run “b” is kept apart from “E” in “a”, since they differ in the "
        "code of E.step."
    ]


def test_objects_go_by_their_recorded_names_and_an_older_runs_id_is_a_fact(tmp_path):
    for name in "CartPole-v1", "Acrobot-v1":
        recorded(tmp_path / name, [1, 2, 3], {"env": {"name": name}}, env="<object: GymnaxEnv>")
    recorded(tmp_path / "old", [7, 8, 9], None)
    table = pj.compare(tmp_path).table()
    assert table.environment.tolist() == ["Acrobot-v1", "CartPole-v1", "CartPole-v1"]


@pytest.mark.parametrize(
    ("setting", "value", "name"),
    [
        ("algorithm", "/{}/mine.py", "mine.py"),
        ("objective", "/{}/losses.py:gentle", "gentle"),
        ("network", "<object: Net>", "Net"),
    ],
)
def test_edited_code_makes_another_method(tmp_path, setting, value, name):
    for run, scores, digest in ("a", 330, "old"), ("b", 9, "new"), ("c", 330, "old"):
        own = {setting: value.format(run)}
        recorded(tmp_path / run, [scores] * 3, {setting: code(name, digest)}, **own)
    for by in setting, "nothing":
        table = pj.compare(tmp_path, by=by).table()
        assert table[[setting, "mean", "runs"]].to_numpy().tolist() == [
            [name, 330, "a and c"],
            [f"{name} (version 2)", 9, "b"],
        ]


def test_options_explain_other_data_but_no_edit(tmp_path):
    for run, size, digest in ("a", 5, "old"), ("b", 9, "old"), ("c", 7, "new"):
        own = {"env": code("E", digest, data={"size": size})}
        recorded(tmp_path / run, [size] * 3, own, env="/e.py:E", env_options={"size": size})
    table = pj.compare(tmp_path, by="env_options.size").table()
    assert table.environment.tolist() == ["E", "E", "E (version 2)"]
    assert table["rank"][:2].tolist() == [1, 2]


@pytest.mark.parametrize(
    "settings", [{"env": "/e.py:E"}, {"env": "<object: E>"}, {"algorithm": "/mine.py"}]
)
def test_older_runs_of_a_users_code_pool_only_on_the_users_word(tmp_path, settings, capsys):
    recorded(tmp_path / "a", [1, 2, 3], None, **settings)
    recorded(tmp_path / "b", [5, 6, 7], None, **settings)
    table = pj.compare(tmp_path, by="nothing").table()
    assert sorted(table["mean"]) == [2, 6] and "same_code=True" in table.attrs["notes"][0]
    assert pj.compare(tmp_path, by="nothing", same_code=True).table()["mean"].tolist() == [4]
    assert cli.main(["compare", str(tmp_path), "--by=nothing", "--same-code"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 2
