import json

from tests.support import run
from tests.training import on_ranks


def test_rank_count_does_not_change_the_result():
    jobs = {ranks: json.loads(run(ranks, on_ranks.__file__).stdout) for ranks in (1, 2, 4)}
    (alone,) = jobs[1]
    assert jobs == {ranks: [alone] * ranks for ranks in jobs}
    assert alone["cartpole over gloo"] == alone["cartpole"]
    assert len({result["weights"] for result in alone.values()}) == len(on_ranks.SCENARIOS) - 1
