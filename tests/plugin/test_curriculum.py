"""The progress curriculum and the step ramp."""

import copy
import io
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from darface_plugin import DArFace, DArFaceConfig, MarginHead
from darface_plugin.heads.adapter import HeadAdapter
from darface_plugin.plugin.curriculum import FIRST_WARNING_STEP, Curriculum
from tests.conftest import ROOT
from tests.method.test_views import UNCAPTURABLE_OPERATORS, OperatorTracer
from tests.plugin.runs import BATCH_SIZE, CLEAN_COUNT, IMAGES, LABELS, make_run
from tests.plugin.third_party import IMAGE_SIZE, WIDTH, Backbone
from tests.support import gather_rows, make_smooth_images, run_on_ranks

CPU = torch.device("cpu")


def simulate_strength(class_count, mean_cosine, label_noise=0.0, width=128, step_count=120):
    """Return the final strength for embeddings with about `mean_cosine` to the centre of their true class."""
    torch.manual_seed(0)
    head = MarginHead(width, class_count)
    adapter = HeadAdapter(head)
    curriculum = Curriculum(follows_progress=True, ramp_step_count=0)
    for step in range(step_count):
        true_labels = torch.randint(class_count, (64,))
        signal = mean_cosine * F.normalize(head.weight.detach()[true_labels])
        embeddings = signal + (1 - mean_cosine**2) ** 0.5 * F.normalize(torch.randn(64, width))
        labels = torch.where(torch.rand(64) < label_noise, torch.randint(class_count, (64,)), true_labels)
        curriculum.update(adapter, embeddings, labels, torch.ones(64, dtype=torch.bool), step)
    return float(curriculum.get_strength(0, CPU))


@pytest.mark.parametrize("class_count", [2, 10, 100_000])
def test_strength_stays_zero_for_an_untrained_network(class_count):
    assert simulate_strength(class_count, mean_cosine=0) == 0


@pytest.mark.parametrize(("class_count", "label_noise"), [(100, 0), (100_000, 0), (100_000, 0.2), (2000, 0.4)])
def test_strength_reaches_one_with_many_classes_and_noisy_labels(class_count, label_noise):
    assert simulate_strength(class_count, mean_cosine=0.5, label_noise=label_noise) == 1


def test_strength_depends_on_neither_the_class_count_nor_the_label_noise():
    expected = simulate_strength(2000, mean_cosine=0.32)
    assert 0.3 < expected < 0.7
    assert simulate_strength(100_000, mean_cosine=0.32) == pytest.approx(expected, abs=0.08)
    assert simulate_strength(2000, mean_cosine=0.32, label_noise=0.2) == pytest.approx(expected, abs=0.08)


def test_strength_never_falls_and_non_finite_embeddings_count_as_errors():
    adapter = HeadAdapter(MarginHead(WIDTH, 30))
    curriculum = Curriculum(follows_progress=True, ramp_step_count=0)
    is_measured = torch.ones(BATCH_SIZE, dtype=torch.bool)
    for step in range(10):
        curriculum.update(adapter, adapter.matrix[LABELS], LABELS, is_measured, step)
    strength = curriculum.get_strength(0, CPU)
    for step in range(50):
        curriculum.update(adapter, torch.full((BATCH_SIZE, WIDTH), torch.nan), LABELS, is_measured, step)
    assert curriculum.accuracy < 0.1
    assert curriculum.get_strength(0, CPU) == strength > 0


def test_update_reads_no_value_from_the_device():
    adapter = HeadAdapter(MarginHead(WIDTH, 5000))
    curriculum = Curriculum(follows_progress=True, ramp_step_count=0)
    inputs = torch.randn(BATCH_SIZE, WIDTH), LABELS, torch.ones(BATCH_SIZE, dtype=torch.bool)
    with OperatorTracer() as trace:
        curriculum.update(adapter, *inputs, step=0)
        curriculum.get_strength(1, CPU)
    assert trace.calls
    assert not UNCAPTURABLE_OPERATORS & {name for name, _ in trace.calls}


def test_step_at_strength_zero_has_the_loss_of_recipe_off():
    darface, network, head = make_run({})
    plain_network = copy.deepcopy(network)
    plain_head = copy.deepcopy(head)
    views, labels = darface.augment(IMAGES, LABELS)
    assert sorted(darface.index.tolist()) == list(range(BATCH_SIZE))
    assert torch.equal(views, IMAGES[darface.index])
    torch.testing.assert_close(head(network(views), labels), plain_head(plain_network(IMAGES), LABELS))


def set_strength(darface, strength):
    state = darface.state_dict()
    state["curriculum"]["strength"] = strength
    darface.load_state_dict(state)


def test_step_at_strength_one_equals_one_without_a_curriculum():
    run = make_run({})
    set_strength(run.darface, 1.0)
    full_strength_run = make_run({"ramp": 0})
    assert torch.equal(run.train_step(), full_strength_run.train_step())
    assert run.darface.metrics["total"] == pytest.approx(full_strength_run.darface.metrics["total"])


def test_images_stay_as_loaded_with_probability_one_minus_strength():
    head = MarginHead(WIDTH, 30)
    network = Backbone()
    darface = DArFace.attach(network, head, {"quality_probability": 1, "seed": 0})
    set_strength(darface, 0.25)
    images = make_smooth_images(400, IMAGE_SIZE)
    labels = torch.arange(400) % 30
    views, view_labels = darface.augment(images, labels)
    is_unchanged = (views == images[darface.index]).flatten(1).all(1)
    assert is_unchanged.float().mean() == pytest.approx(0.75, abs=0.06)
    assert torch.equal(view_labels, labels[darface.index])

    embeddings = network(views)
    head(embeddings, view_labels)
    is_pair = darface.index[300:340] == darface.index[360:]
    assert torch.equal(is_pair, ~is_unchanged[360:])
    distances = 1 - F.cosine_similarity(embeddings[300:340], embeddings[360:])
    assert darface.metrics["contrastive"] == pytest.approx((distances * is_pair).mean().item(), abs=1e-6)


class Trainer:
    """A three-line loop on a task that is learned in a few dozen steps."""

    def __init__(self, rank=0, sample_rate=1.0, is_sharded=True, settings=None):
        torch.manual_seed(0)
        self.network = nn.Sequential(Backbone(), nn.BatchNorm1d(WIDTH))
        self.head = MarginHead(WIDTH, 200, "cosface", 16, 0.2, sample_rate) if is_sharded else nn.Linear(WIDTH, 200)
        self.optimizer = torch.optim.SGD([*self.network.parameters(), *self.head.parameters()], 0.1)
        self.darface = DArFace.attach(self.network, self.head, settings)
        self.rank = rank

    def train_steps(self, step_count):
        for _ in range(step_count):
            images = make_smooth_images(BATCH_SIZE, IMAGE_SIZE, seed=self.rank)
            images, labels = self.darface.augment(images, torch.arange(BATCH_SIZE) * 10 + self.rank)
            if isinstance(self.head, MarginHead):
                loss = self.head(self.network(images), labels)
            else:
                loss = self.darface.finish(F.cross_entropy(self.head(self.network(images)), labels))
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()

    def load_checkpoint_of(self, other):
        file = io.BytesIO()
        torch.save({"backbone": other.network.state_dict(), "head": other.head.state_dict()}, file)
        checkpoint = torch.load(io.BytesIO(file.getvalue()))
        self.network.load_state_dict(checkpoint["backbone"])
        self.head.load_state_dict(checkpoint["head"])


def test_training_with_a_sampled_head_reaches_full_strength():
    trainer = Trainer(sample_rate=0.1)
    trainer.train_steps(1)
    assert trainer.darface.metrics["strength"] == 0
    trainer.train_steps(80)
    assert trainer.darface.metrics["strength"] == 1


def test_three_line_loop_resumes_bit_for_bit_from_the_heads_state_dict():
    original = Trainer()
    original.train_steps(10)
    assert 0 < original.darface.metrics["strength"] < 1
    assert list(original.head.state_dict()) == ["weight"]
    resumed = Trainer()
    resumed.load_checkpoint_of(original)
    original.train_steps(3)
    resumed.train_steps(3)
    assert resumed.darface.state_dict() == original.darface.state_dict()
    assert torch.equal(resumed.head.weight, original.head.weight)


def test_three_line_run_of_an_earlier_release_keeps_the_step_ramp():
    original = Trainer(settings={"curriculum": "steps"})
    original.train_steps(3)
    original.darface.detach()  # Earlier releases stored nothing in the head's state dict.
    resumed = Trainer()
    resumed.load_checkpoint_of(original)
    original.darface = DArFace.attach(original.network, original.head, {"curriculum": "steps"})
    original.train_steps(2)
    resumed.train_steps(2)
    assert torch.equal(resumed.head.weight, original.head.weight)


def test_strength_reaches_one_although_mixup_limits_the_accuracy():
    torch.manual_seed(0)
    adapter = HeadAdapter(MarginHead(128, 100))
    curriculum = Curriculum(follows_progress=True, ramp_step_count=0)
    for step in range(500):
        labels = torch.randperm(100)[:64]
        embeddings = F.normalize(adapter.matrix.detach()[labels])
        mixed_embeddings = embeddings.lerp(embeddings.roll(1, 0), torch.rand(64, 1))
        curriculum.update(adapter, mixed_embeddings, labels, torch.ones(64, dtype=torch.bool), step)
    assert curriculum.accuracy < 0.6
    assert curriculum.get_strength(0, CPU) == 1


def test_low_strength_is_reported_halfway_and_once_at_the_end(caplog):
    trainer = Trainer(settings={"total_steps": 4})
    trainer.train_steps(4)
    trainer.darface.detach()
    halfway, end = caplog.messages
    assert "after 2 steps" in halfway
    assert "at the end of the run, after 4 steps" in end
    assert "curriculum='steps'" in end


def test_low_strength_is_reported_in_a_run_of_unknown_length(caplog):
    trainer = Trainer()
    trainer.darface.step = FIRST_WARNING_STEP - 2
    trainer.train_steps(3)
    assert len(caplog.messages) == 1
    trainer.darface.detach()
    assert "at the end of the run" in caplog.messages[1]


def test_low_strength_is_reported_at_exit_if_the_loop_never_detaches():
    program = "from tests.plugin.runs import make_run; make_run({}).train_step()"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True, cwd=ROOT)
    assert "at the end of the run" in result.stderr


def test_run_that_reaches_full_strength_gets_no_warning(caplog):
    trainer = Trainer(settings={"total_steps": 100})
    trainer.train_steps(100)
    trainer.darface.detach()
    assert caplog.messages == []


def check_ranks_agree(rank, world_size):
    for is_sharded in (True, False):
        trainer = Trainer(rank, is_sharded=is_sharded)
        trainer.train_steps(15)
        state = trainer.darface.state_dict()["curriculum"]
        states = gather_rows(torch.tensor([[*state["means"], state["strength"]]]))
        assert torch.equal(states[0], states[1])
        assert state["strength"] > 0


def test_state_is_equal_on_all_ranks():
    run_on_ranks(2, check_ranks_agree)


def compute_views_at(step, cfg):
    """Return the images of that step, and their sources."""
    run = make_run(cfg)
    run.darface.step = step
    return run.train_step(), IMAGES[run.darface.index]


@pytest.mark.parametrize(
    "cfg",
    [{"total_step": 1000, "curriculum": "steps"}, DArFaceConfig(total_steps=1000, ramp=0.3)],
    ids=["host config", "settings"],
)
def test_step_ramp_increases_the_strength_of_the_views(cfg):
    errors = []
    for step in (0, 100, 299):
        views, sources = compute_views_at(step, cfg)
        errors.append(F.l1_loss(views[15:18], sources[15:18]))
    assert errors[0] < 0.1 * errors[1]
    assert errors[1] < 0.7 * errors[2]
    assert torch.equal(views, compute_views_at(299, DArFaceConfig(ramp=0))[0])


def test_step_ramp_increases_the_resolution_loss_of_clean_images():
    errors = []
    for step in (0, 299):
        settings = {"curriculum": "steps", "total_steps": 1000, "quality_probability": 1}
        reduced, _ = compute_views_at(step, {**settings, "quality_side": 4})
        full, _ = compute_views_at(step, {**settings, "quality_side": 112})
        errors.append(F.l1_loss(reduced[:CLEAN_COUNT], full[:CLEAN_COUNT]))
    assert 0 < errors[0] < 0.1 * errors[1]


def test_step_ramp_without_a_length_takes_900_steps():
    views, _ = compute_views_at(400, {"curriculum": "steps"})
    assert torch.equal(views, compute_views_at(400, {"curriculum": "steps", "total_steps": 3000})[0])


def test_search_during_ramp_false_delays_the_search():
    run = make_run({"search_during_ramp": False, "total_steps": 10, "tune": False})
    modes = []
    run.network.register_forward_hook(lambda module, *_: modes.append(module.training))
    for _ in range(4):
        run.train_step()
    assert modes == [True, True, False, True, False, True]
