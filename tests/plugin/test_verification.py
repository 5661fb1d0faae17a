"""What `attach` infers about a head and a backbone is verified in the first step."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from darface_plugin import DArFace, DArFaceError, MarginHead
from darface_plugin.heads.adapter import HeadAdapter
from tests.plugin.runs import BATCH_SIZE, FULL_STRENGTH
from tests.plugin.third_party import CLASS_COUNT, IMAGE_SIZE, WIDTH, Backbone, BinaryHead, LogitsHead, LossHead
from tests.support import make_smooth_images

IMAGES = make_smooth_images(BATCH_SIZE, IMAGE_SIZE)
LABELS = torch.arange(BATCH_SIZE) % CLASS_COUNT


class CosFaceHead(nn.Module):
    def __init__(self, shape=(CLASS_COUNT, WIDTH)):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(shape))
        self.s = 16.0

    def compute_cosines(self, embeddings):
        return F.normalize(embeddings) @ F.normalize(self.weight).T

    def forward(self, embeddings, labels):
        cosines = self.compute_cosines(embeddings)
        return F.cross_entropy(self.s * (cosines - 0.3 * F.one_hot(labels, cosines.shape[1])), labels)


class SubCentreHead(CosFaceHead):
    def __init__(self, shape=(3 * CLASS_COUNT, WIDTH)):
        super().__init__(shape)

    def compute_cosines(self, embeddings):
        cosines = F.normalize(embeddings) @ F.normalize(self.weight.view(-1, WIDTH)).T
        return cosines.view(len(embeddings), CLASS_COUNT, 3).amax(2)


class SquareByColumnHead(CosFaceHead):
    def __init__(self):
        super().__init__((WIDTH, WIDTH))

    def compute_cosines(self, embeddings):
        return F.normalize(embeddings) @ F.normalize(self.weight, dim=0)


class ProjectionHead(CosFaceHead):
    def __init__(self, class_count=40, projected_width=WIDTH):
        super().__init__((class_count, projected_width))
        self.projection = nn.Linear(WIDTH, projected_width)

    def compute_cosines(self, embeddings):
        return super().compute_cosines(self.projection(embeddings))


class StatefulHead(SubCentreHead):
    """Changes a buffer in place, replaces another, counts its calls and draws random numbers, in eval mode too."""

    def __init__(self):
        super().__init__()
        self.register_buffer("norm_sum", torch.zeros(()))
        self.register_buffer("last_norm", torch.zeros(()))
        self.call_count = 0

    def forward(self, embeddings, labels):
        self.last_norm = embeddings.detach().norm()
        self.norm_sum += self.last_norm + torch.rand(())
        self.call_count += 1
        return super().forward(embeddings, labels)


class FixedBatchHead(SubCentreHead):
    def forward(self, embeddings, labels):
        assert len(embeddings) == BATCH_SIZE
        return super().forward(embeddings, labels)


class SubCentreLogitsHead(SubCentreHead):
    def forward(self, embeddings):
        return self.s * self.compute_cosines(embeddings)


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


def compute_loss(head, embeddings, labels):
    if isinstance(head, LogitsHead):
        output = head(F.normalize(embeddings), torch.ones(len(labels), 1), labels)
    elif isinstance(head, (nn.Linear, SubCentreLogitsHead)):
        output = head(embeddings)
    else:
        output = head(embeddings, labels)
    return F.cross_entropy(output, labels) if output.ndim else output


def train_steps(darface, network, head, step_count=2, select_embeddings=lambda output: output):
    """Return the views of the last step."""
    for _ in range(step_count):
        views, labels = darface.augment(IMAGES, LABELS)
        darface.finish(compute_loss(head, select_embeddings(network(views)), labels)).backward()
    return views


def compute_min_cosine_to_gradient(compute_direction, head):
    embeddings = torch.randn(8, WIDTH, requires_grad=True)
    labels = torch.arange(8)
    (gradient,) = torch.autograd.grad(compute_loss(head, embeddings, labels), embeddings)
    direction = compute_direction(embeddings.detach(), labels)
    return F.cosine_similarity(direction, gradient, eps=1e-30).min()


@pytest.mark.parametrize("make_head", [lambda: nn.Linear(WIDTH, CLASS_COUNT), LogitsHead, LossHead, CosFaceHead])
def test_direction_from_the_centres_is_kept_where_it_is_the_gradient(make_head, caplog):
    network = Backbone()
    head = make_head()
    assert compute_min_cosine_to_gradient(HeadAdapter(head).compute_direction, head) > 0.9999
    darface = DArFace.attach(network, head)
    with caplog.at_level(logging.INFO, "darface"):
        train_steps(darface, network, head)
    assert "uses autograd" not in caplog.text
    assert "strength" in darface.metrics


@pytest.mark.parametrize(
    "make_head",
    [
        SubCentreHead,
        lambda: SubCentreHead((CLASS_COUNT, 3, WIDTH)),
        SubCentreLogitsHead,
        SquareByColumnHead,
        ProjectionHead,
        lambda: ProjectionHead(class_count=CLASS_COUNT),
        lambda: ProjectionHead(class_count=500, projected_width=16),
        BinaryHead,
    ],
    ids=["sub-centre", "3-d", "logits", "square", "projection", "large projection", "narrow projection", "binary"],
)
def test_search_uses_autograd_where_the_centres_give_another_direction(make_head):
    network = Backbone()
    head = make_head()
    darface = DArFace.attach(network, head, FULL_STRENGTH)
    train_steps(darface, network, head)
    assert darface.metrics["random_share"] == 0
    assert compute_min_cosine_to_gradient(darface._compute_direction, head) > 0.99


@pytest.mark.skipif(torch.__version__ < "2", reason="hooks cannot see keyword arguments")
def test_labels_may_be_a_keyword_argument():
    network = Backbone()
    head = SubCentreHead()
    darface = DArFace.attach(network, head, FULL_STRENGTH)
    for _ in range(2):
        views, labels = darface.augment(IMAGES, LABELS)
        head(network(views), labels=labels).backward()
    assert compute_min_cosine_to_gradient(darface._compute_direction, head) > 0.99


def test_verification_and_search_leave_the_head_and_the_random_state_unchanged():
    network = Backbone()
    head = StatefulHead()
    plain_head = copy.deepcopy(head)
    darface = DArFace.attach(network, head, {**FULL_STRENGTH, "contrastive_weight": 0})
    for _ in range(3):
        initial_random_state = torch.get_rng_state()
        views, labels = darface.augment(IMAGES, LABELS)
        head(network(views), labels).backward()
        random_state = torch.get_rng_state()
        torch.set_rng_state(initial_random_state)
        plain_head(network(views), labels).backward()
        assert torch.equal(torch.get_rng_state(), random_state)
    assert head.call_count == 3
    assert head.training
    torch.testing.assert_close(head.state_dict(), plain_head.state_dict(), rtol=0, atol=0)
    assert torch.equal(head.weight.grad, plain_head.weight.grad)


def test_unverifiable_head_is_refused_until_search_loss_is_given():
    network = Backbone()
    head = FixedBatchHead()
    darface = DArFace.attach(network, head, FULL_STRENGTH)
    with pytest.raises(DArFaceError, match=r"FixedBatchHead.*search_loss"):
        train_steps(darface, network, head)
    darface.detach()

    def search_loss(embeddings, labels):
        return SubCentreHead.forward(head, embeddings, labels)

    darface = DArFace.attach(network, head, FULL_STRENGTH, search_loss=search_loss)
    train_steps(darface, network, head)
    assert darface.metrics["random_share"] == 0


def test_search_loss_may_call_the_attached_head():
    network = Backbone()
    head = SubCentreHead()
    darface = DArFace.attach(network, head, FULL_STRENGTH, search_loss=head)
    train_steps(darface, network, head)
    assert compute_min_cosine_to_gradient(darface._compute_direction, head) > 0.99


def test_unverifiable_head_trains_without_the_search():
    network = Backbone()
    head = FixedBatchHead()
    darface = DArFace.attach(network, head, {"search": False}, total_steps=3)
    views = train_steps(darface, network, head)
    assert not torch.equal(views, IMAGES[darface.index])  # The step ramp has replaced the progress curriculum.


def test_overflowed_gradient_defers_the_verification():
    network = Backbone()
    head = SubCentreHead()
    darface = DArFace.attach(network, head, FULL_STRENGTH)
    views, labels = darface.augment(IMAGES, LABELS)
    (head(network(views), labels) * torch.inf).backward()
    train_steps(darface, network, head)
    assert compute_min_cosine_to_gradient(darface._compute_direction, head) > 0.99


def test_anchors_do_not_overwrite_a_matrix_that_is_not_the_centres():
    network = Backbone()
    head = ProjectionHead(class_count=CLASS_COUNT)
    initial_state = copy.deepcopy(head.state_dict())
    train_steps(DArFace.attach(network, head, anchor=copy.deepcopy(network)), network, head, step_count=3)
    torch.testing.assert_close(head.state_dict(), initial_state, rtol=0, atol=0)


def pack_logits_first(norms, unit):
    return unit.roll(1, dims=1), norms * unit


@pytest.mark.parametrize("uses_anchor", [False, True])
def test_embeddings_are_identified_among_outputs_of_equal_width(uses_anchor):
    def compute_views(pack_output, select_embeddings):
        torch.manual_seed(0)
        network = Backbone(pack_output)
        head = MarginHead(WIDTH, CLASS_COUNT)
        if uses_anchor:
            head.weight.data = F.normalize(network.layers(IMAGES[:CLASS_COUNT])).detach()
        darface = DArFace.attach(network, head, FULL_STRENGTH, anchor=copy.deepcopy(network) if uses_anchor else None)
        return train_steps(darface, network, head, select_embeddings=select_embeddings), darface.metrics

    views, metrics = compute_views(pack_logits_first, lambda output: output[1])
    expected_views, expected_metrics = compute_views(lambda norms, unit: norms * unit, lambda output: output)
    assert torch.equal(views, expected_views)
    assert metrics == expected_metrics


def test_module_between_backbone_and_head_must_be_declared():
    network = Backbone()
    neck = nn.Linear(WIDTH, WIDTH)
    head = MarginHead(WIDTH, CLASS_COUNT)
    darface = DArFace.attach(network, head, FULL_STRENGTH)
    with pytest.raises(DArFaceError, match=r"\[backbone, module\].*embedding_selector"):
        train_steps(darface, network, head, select_embeddings=neck)
    darface.detach()

    darface = DArFace.attach([network, neck], head, {**FULL_STRENGTH, "seed": 0})
    views = train_steps(darface, network, head, select_embeddings=neck)
    darface.detach()
    darface = DArFace.attach(network, head, {**FULL_STRENGTH, "seed": 0}, embedding_selector=neck)
    assert torch.equal(train_steps(darface, network, head, select_embeddings=neck), views)
