import pandas as pd
import pytest
from helpers import Dial, tiny

import purejaxppo as pj

SEARCH = tiny(1, seeds=range(1), eval_episodes=4) | {"trials": 3, "batch": 3, "check_seeds": 3}
SEARCH |= {"sweep": {"env_params.level": [1, 3, 2]}}


def test_tune_finds_the_best_point_and_a_second_call_returns_it(tmp_path, monkeypatch, capsys):
    monkeypatch.delattr("purejaxppo.runner.machine.configure")  # a user's JAX is left as it is
    study = pj.tune(Dial(), out=tmp_path, resume=True, **SEARCH)
    assert study.best == {"env_params.level": 3}
    assert study.trials[["env_params.level", "score"]].values.tolist() == [[3, 12], [2, 8], [1, 4]]
    assert study.check.summary[["seed", "eval_return"]].values.tolist() == [
        [1, 12],
        [2, 12],
        [3, 12],
    ]
    assert "Trial 1 scores 12 on 3 fresh seeds." in repr(study)
    assert capsys.readouterr() == ("", "")

    monkeypatch.delattr("purejaxppo.runner.programs.Programs.compile")
    again = pj.tune(Dial(), out=tmp_path, resume=True, **SEARCH)
    pd.testing.assert_frame_equal(again.trials, study.trials)
    assert again.check.policy().act(Dial().reset(None, {"level": 3})[1])[0] in (0, 1)
    for name, value in ("batch", 2), ("total_steps", 64), ("gamma", 0.5):
        with pytest.raises(pj.UsageError, match=f"another experiment: {name} is .* {value} here"):
            pj.tune(Dial(), out=tmp_path, resume=True, **SEARCH | {name: value})
