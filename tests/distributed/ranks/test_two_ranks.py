import pytest
import torch

import trainwidget as tw
from tests.distributed.ranks import scenarios
from tests.distributed.ranks.torchrun import on_two_ranks
from tests.support import assert_same_weights


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return folder, *on_two_ranks("-m", scenarios.__name__, folder)


@pytest.fixture
def seen(job):
    folder, log, _ = job

    def by_both_ranks(name):
        files = [folder / f"{name}-{rank}.pt" for rank in (0, 1)]
        assert all(file.exists() for file in files), log
        return [torch.load(file) for file in files]

    return by_both_ranks


def assert_in_step(first, second):
    assert_same_weights(first["weights"], second["weights"])
    assert first["events"] == second["events"]
    torch.testing.assert_close(first["curves"], second["curves"], rtol=0, atol=0)


def test_the_job_exits_cleanly(job):
    _, log, code = job
    assert code == 0, log
    assert "find_unused_parameters" not in log


@pytest.mark.parametrize("variant", scenarios.VARIANTS)
def test_two_ranks_match_one_process_with_the_doubled_batch(seen, variant):
    first, second = (each[variant] for each in seen("doubled_batch"))
    alone = scenarios.steered(variant, 16)
    assert_in_step(first, second)
    assert [event["kind"] for event in first["events"]] == ["set_lr", "next_phase"]
    torch.testing.assert_close(first["weights"], alone["weights"], rtol=1e-4, atol=1e-5)
    # A step's F1 is the mean of the ranks' scores. An epoch's is exact, as the rows show.
    del first["curves"]["train/f1"], alone["curves"]["train/f1"]
    torch.testing.assert_close(first["curves"], alone["curves"], rtol=1e-4, atol=1e-5)
    blank = {"seconds": 0, "phase": 0}
    for ours, theirs in zip(first["epochs"], alone["epochs"], strict=True):
        assert ours | blank == pytest.approx(theirs | blank, rel=1e-4)


def test_even_batches_give_the_weights_of_a_plain_ddp_loop(seen):
    first, _ = seen("plain_ddp")
    assert_same_weights(first["plain"], first["ours"])


def test_each_sample_counts_once_an_epoch_in_a_new_order(seen):
    first, second = seen("coverage")
    assert first["steps"] == 10
    orders = []
    for epoch in (slice(0, 5), slice(5, 10)):
        *real, filler = second["seen"][epoch]
        assert filler == first["seen"][epoch][-1]
        orders.append([row for batch in first["seen"][epoch] + real for row in batch])
        assert sorted(orders[-1]) == list(range(33))
    assert orders[0] != orders[1]


def test_unfreezing_undo_and_rewind_keep_the_ranks_together_and_replay(seen):
    first, second = seen("by_hand")
    assert_in_step(first["steered"], second["steered"])
    assert {"set_lr", "next_phase", "rewind", "add_phase"} <= {
        event["kind"] for event in first["steered"]["events"]
    }
    assert_same_weights(first["steered"]["weights"], first["replayed"]["weights"])


def test_a_command_to_a_running_job_applies_at_one_step_on_every_rank(seen):
    first, second = seen("while_running")
    assert [event["kind"] for event in first["events"]] == ["set_lr"] * 3 + ["stop"]
    assert_in_step(first, second)


def test_a_callback_on_rank_0_alone_stops_both(seen):
    assert seen("callback_on_one_rank") == [("stopped", 5)] * 2


def test_rescue(seen):
    first, second = seen("rescued")
    assert_in_step(first, second)
    assert "rescue" in [event["kind"] for event in first["events"]]
    assert first["curves"]["train/loss"].max() < 3


def test_a_resume_in_mid_epoch_is_exact_on_each_rank(seen):
    for rank in seen("resumed"):
        assert ("reopen", 6) in [(e["kind"], e["step"]) for e in rank["resumed"]["events"]]
        assert_same_weights(rank["resumed"]["weights"], rank["unbroken"]["weights"])


def test_another_number_of_ranks_cannot_resume(job, seen):
    seen("resumed")
    trainer = scenarios.trainer_of(scenarios.network())
    with pytest.raises(Exception, match="2 ranks"):
        trainer.start(
            scenarios.loader(),
            scenarios.blobs(30),
            epochs=3,
            folder=job[0] / "run",
            if_exists="resume",
        )
    assert tw.runs() == []


def test_a_parameter_that_the_loss_does_not_use_is_no_obstacle(seen):
    first, second = seen("unused_parameters")
    assert_in_step(first, second)
    assert first["weights"]["spare"].tolist() == [1, 1]


def test_a_nan_on_one_rank_stays_out_of_both(seen):
    for error, step, weights in seen("nan_on_one_rank"):
        assert (error, step) == ("NonFiniteError", 1)
        assert all(value.isfinite().all() for value in weights.values())


def test_an_error_on_one_rank_fails_the_other(seen):
    assert seen("error_on_one_rank") == ["RankLostError", "KeyError"]


def test_a_pause_may_outlast_the_collective_timeout(seen):
    assert seen("long_pause") == ["finished"] * 2
