"""OLMo-core's own trainer under FSDP, against one rank. `test_fsdp` must pass, and the others must fail.

Usage: pip install ai2-olmo-core==2.4.0, and then ci-lib test benchmarks/training_olmo_core.py
"""

import pytest
import torch
from olmo_core.config import DType
from olmo_core.data.data_loader import DataLoaderBase
from olmo_core.distributed.parallel import DataParallelType
from olmo_core.nn.transformer import TransformerConfig
from olmo_core.optim import AdamWConfig, CosWithWarmup
from olmo_core.train import Duration, TrainerConfig
from olmo_core.train.train_module import TransformerDataParallelConfig, TransformerTrainModuleConfig

pytestmark = pytest.mark.trains_like(ranks=1)
WORDS, ROWS, LENGTH, STEPS = 128, 8, 32, 6


class Loader(DataLoaderBase):
    total_batches = STEPS
    padded_step = None

    def _iter_batches(self):
        for step in range(1, STEPS + 1):
            words = torch.randint(WORDS, (ROWS, LENGTH), generator=torch.Generator().manual_seed(step))
            mask = torch.ones_like(words, dtype=torch.bool)
            if step == self.padded_step:
                mask[0, -2:] = False
            yield {
                name: rows.chunk(self.dp_world_size)[self.dp_rank]
                for name, rows in (("input_ids", words), ("label_mask", mask))
            }

    def get_mock_batch(self):
        return next(self._iter_batches())

    def global_num_tokens_in_batch(self, batch):
        return ROWS * LENGTH

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass

    def reshuffle(self, epoch=None, **_):
        self._epoch = epoch


def fit(world, dtype=None, change=lambda trainer: None):
    model = TransformerConfig.llama_like(d_model=64, vocab_size=WORDS, n_layers=2, n_heads=4).build(
        init_device="meta"
    )
    module = TransformerTrainModuleConfig(
        rank_microbatch_size=2 * LENGTH,
        max_sequence_length=LENGTH,
        optim=AdamWConfig(lr=1e-3, weight_decay=0.1),
        dp_config=TransformerDataParallelConfig(name=DataParallelType.fsdp, param_dtype=dtype),
        max_grad_norm=1.0,
        scheduler=CosWithWarmup(warmup=2),
    ).build(model, device=world.device)
    loader = Loader(
        work_dir=world.workdir,
        global_batch_size=ROWS * LENGTH,
        dp_world_size=world.size,
        dp_rank=world.rank,
        fs_local_rank=world.rank,
    )
    config = TrainerConfig(
        save_folder=str(world.workdir),
        max_duration=Duration.steps(STEPS),
        no_checkpoints=True,
        device=str(world.device),
    )
    trainer = config.build(module, loader)
    change(trainer)
    trainer.fit()


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("dtype", [None, DType.bfloat16])
def test_fsdp(world, dtype):
    fit(world, dtype)


@pytest.mark.ranks(2)
def test_one_gradient_is_not_averaged_from_step_3(world):
    def seed_the_bug(trainer):
        weight = trainer.train_module.model.blocks["0"].feed_forward.w2.weight
        step = trainer.train_module.optim_step

        def optim_step():
            weight.grad *= world.size if trainer.global_step >= 3 else 1
            step()

        trainer.train_module.optim_step = optim_step

    fit(world, change=seed_the_bug)


@pytest.mark.ranks(2)
def test_two_padded_words(world):
    fit(world, change=lambda trainer: setattr(trainer.data_loader, "padded_step", 4))
