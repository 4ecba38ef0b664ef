import pytest
import torch
import transformers
from torch import nn

import trainwidget as tw
from tests.contract.loops import HuggingFace, Lightning
from tests.distributed.ranks import watched
from tests.distributed.ranks.torchrun import on_two_ranks


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    return folder, on_two_ranks("-m", watched.__name__, folder)[0]


@pytest.mark.parametrize("name", watched.SCENARIOS)
def test_on_two_ranks(job, name):
    folder, log = job
    assert all((folder / f"{name}-{rank}").exists() for rank in (0, 1)), log


def test_fsdp_and_deepspeed_are_refused_by_name_at_once():
    from torch.distributed.fsdp import FSDPModule

    for base, name in ((FSDPModule, "FSDP"), (type("DeepSpeedEngine", (), {}), "DeepSpeed")):
        model = nn.Linear(2, 1)
        model.__class__ = type("Sharded", (base, nn.Linear), {})
        with pytest.raises(NotImplementedError, match=f"{name} is not supported"):
            tw.watch(torch.optim.SGD(model.parameters(), 0.1), model=model)
    trainer = HuggingFace().made()

    class Sharding(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            trainer.is_deepspeed_enabled = True

    trainer.add_callback(Sharding)
    with pytest.raises(NotImplementedError, match="DeepSpeed is not supported"):
        tw.transformers.train(trainer)
    trainer, *rest = Lightning().arguments()
    trainer.strategy.__class__ = type("FSDPStrategy", (type(trainer.strategy),), {})
    with pytest.raises(NotImplementedError, match="FSDP is not supported"):
        tw.lightning.fit(trainer, *rest)
