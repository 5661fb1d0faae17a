"""MarginHead and the search direction, against a float64 reference and against the host's head."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from darface_plugin import DArFaceError, MarginHead
from darface_plugin.heads import adapter
from darface_plugin.heads.adapter import HeadAdapter
from tests.reference import NormStatistics, compute_reference_losses
from tests.support import compute_relative_error, gather_rows, run_on_ranks

CLASS_COUNT = 41
EMBEDDING_SIZE = 24
LOCAL_BATCH_SIZE = 6
SCALE = 30
DEFAULT_MARGINS = {"arcface": 0.5, "cosface": 0.4, "adaface": 0.4}
FILTER_THRESHOLDS = (0, 0.2)


def get_local_slice(rank):
    return slice(rank * LOCAL_BATCH_SIZE, (rank + 1) * LOCAL_BATCH_SIZE)


def make_global_batch(head, world_size, seed):
    """Return embeddings near their centres, with norms on both sides of AdaFace's mean, the labels, and all centres."""
    generator = torch.Generator().manual_seed(seed)
    batch_size = world_size * LOCAL_BATCH_SIZE
    labels = torch.randint(CLASS_COUNT, (batch_size,), generator=generator)
    centres = gather_rows(head.weight)
    noise = 0.3 * torch.randn(batch_size, EMBEDDING_SIZE, generator=generator)
    scales = 70 * torch.rand(batch_size, 1, generator=generator)
    return (F.normalize(centres[labels]) + noise) * scales, labels, centres


def sample_classes(head, labels):
    """Return the classes that all ranks sample: those of the batch, then those with the highest random scores."""
    local_classes = range(head.class_start, head.class_start + head.num_local)
    scores = dict(zip(local_classes, torch.rand(head.num_local).tolist()))
    positive_classes = set(labels.tolist()) & set(local_classes)
    negative_classes = sorted(set(local_classes) - positive_classes, key=scores.get, reverse=True)
    negative_count = max(0, int(head.sample_rate * head.num_local) - len(positive_classes))
    sampled_classes = sorted([*positive_classes, *negative_classes[:negative_count]])
    return gather_rows(torch.tensor(sampled_classes, dtype=torch.long))


def compare_with_reference(rank, world_size):
    local_slice = get_local_slice(rank)
    for margin, sample_rate, threshold in itertools.product(DEFAULT_MARGINS, (1, 0.7, 0.05), FILTER_THRESHOLDS):
        torch.manual_seed(rank)
        head = MarginHead(EMBEDDING_SIZE, CLASS_COUNT, margin, SCALE, None, sample_rate, threshold).double()
        statistics = NormStatistics()
        for step in range(3):
            embeddings, labels, centres = make_global_batch(head, world_size, seed=step)
            local_embeddings = embeddings[local_slice].clone().requires_grad_()
            head.zero_grad()
            rng_state = torch.get_rng_state()
            loss = head(local_embeddings, labels[local_slice])
            loss.backward()

            torch.set_rng_state(rng_state)
            classes = sample_classes(head, labels)
            sampled_labels = torch.searchsorted(classes, labels)
            embeddings.requires_grad_()
            centres.requires_grad_()
            quality = statistics.compute_quality(embeddings)
            expected_loss = compute_reference_losses(
                embeddings, centres[classes], sampled_labels, margin, DEFAULT_MARGINS[margin], SCALE, threshold, quality
            ).mean()
            expected_loss.backward()
            assert compute_relative_error(loss, expected_loss) < 1e-9
            assert compute_relative_error(gather_rows(local_embeddings.grad) / world_size, embeddings.grad) < 1e-9
            assert compute_relative_error(gather_rows(head.weight.grad), centres.grad) < 1e-9
        if margin == "adaface":
            assert head.state_dict()["margin.norm_mean"].item() == pytest.approx(statistics.mean)
            assert head.state_dict()["margin.norm_deviation"].item() == pytest.approx(statistics.std)


@pytest.mark.parametrize("world_size", [1, 2])
def test_loss_and_gradients_match_float64_reference(world_size):
    run_on_ranks(world_size, compare_with_reference)


def compare_with_host_head(rank, world_size):
    from losses import CombinedMarginLoss
    from partial_fc_v2 import PartialFC_V2

    from darface_plugin.host.replacements import make_margin_head

    def build_plugin_head(*arguments):
        return make_margin_head(False, None, *arguments)

    local_slice = get_local_slice(rank)
    margin_lists = [(1, 0.5, 0), (1, 0, 0.4)]
    for margin_list, sample_rate, threshold in itertools.product(margin_lists, (1, 0.7, 0.05, 0), FILTER_THRESHOLDS):
        results = []
        for build_head in (PartialFC_V2, build_plugin_head):
            torch.manual_seed(rank)
            margin_loss = CombinedMarginLoss(64, *margin_list, threshold)
            head = build_head(margin_loss, EMBEDDING_SIZE, CLASS_COUNT, sample_rate, False)
            embeddings, labels, _ = make_global_batch(head, world_size, seed=0)
            embeddings[0] *= -1  # This sample's loss exceeds the value at which the host clamps it.
            local_embeddings = embeddings[local_slice].clone().requires_grad_()
            loss = head(local_embeddings, labels[local_slice])
            loss.backward()
            gradients = {"grad_embeddings": local_embeddings.grad, "grad_weight": head.weight.grad}
            results.append({"state": head.state_dict(), "loss": loss, **gradients})
        host_result, plugin_result = results
        torch.testing.assert_close(host_result, plugin_result, rtol=1e-4, atol=1e-4)

        # Without class sampling, the search direction is that of the host's own gradient.
        if sample_rate == 1:
            search_direction = HeadAdapter(head).compute_direction(local_embeddings, labels[local_slice])
            host_gradient = host_result["grad_embeddings"]
            is_unsaturated = host_gradient.norm(dim=1) > 1e-3  # For easy samples it is below float32's precision.
            assert F.cosine_similarity(search_direction, host_gradient)[is_unsaturated].min() > 1 - 1e-5


@pytest.mark.upstream
@pytest.mark.parametrize("world_size", [1, 2])
def test_state_loss_and_gradients_match_host_head(upstream, world_size):
    run_on_ranks(world_size, compare_with_host_head, host=upstream)


def compare_direction_with_reference(rank, world_size):
    local_slice = get_local_slice(rank)
    for margin, threshold, chunk_size in itertools.product(("arcface", "cosface"), FILTER_THRESHOLDS, (1, 50, 10**6)):
        adapter.MAX_CHUNK_LOGIT_COUNT = chunk_size
        torch.manual_seed(rank)
        head = MarginHead(EMBEDDING_SIZE, CLASS_COUNT, margin, SCALE, interclass_filtering_threshold=threshold).double()
        embeddings, labels, centres = make_global_batch(head, world_size, seed=0)
        embeddings.requires_grad_()
        losses = compute_reference_losses(
            embeddings, centres, labels, margin, DEFAULT_MARGINS[margin], SCALE, threshold
        )
        losses.sum().backward()
        search_direction = HeadAdapter(head).compute_direction(embeddings[local_slice], labels[local_slice])
        assert F.cosine_similarity(search_direction, embeddings.grad[local_slice]).min() > 1 - 1e-9

        # Without a margin, the cross-entropy is the softplus of the candidates' loss.
        candidates = torch.stack([embeddings, embeddings.roll(1, 0), -embeddings]).detach()
        candidate_losses = HeadAdapter(head).compare_candidates(candidates[:, local_slice], labels[local_slice])
        for candidate, actual in zip(candidates, candidate_losses):
            expected = compute_reference_losses(candidate, centres, labels, "cosface", 0, SCALE, threshold)
            torch.testing.assert_close(F.softplus(actual, threshold=100), expected[local_slice])


@pytest.mark.parametrize("world_size", [1, 2])
def test_search_direction_and_candidate_losses_match_the_reference(world_size):
    run_on_ranks(world_size, compare_direction_with_reference)


def test_search_direction_handles_easy_large_and_nan_embeddings():
    torch.manual_seed(0)
    head = MarginHead(EMBEDDING_SIZE, CLASS_COUNT)
    easy_embedding = head.weight[0].detach() + 1e-4 * torch.randn(EMBEDDING_SIZE)
    embeddings = torch.stack([easy_embedding, easy_embedding * 1e30, easy_embedding * torch.nan])
    labels = torch.zeros(3, dtype=torch.long)
    easy_direction, large_direction, nan_direction = HeadAdapter(head).compute_direction(embeddings, labels)
    assert easy_direction.norm() > 0.1
    assert nan_direction.isnan().all()
    torch.testing.assert_close(large_direction, easy_direction)


def test_autocast_changes_neither_loss_nor_gradient():
    head = MarginHead(EMBEDDING_SIZE, CLASS_COUNT)
    embeddings = torch.randn(4, EMBEDDING_SIZE)

    def compute_loss_and_gradient(use_autocast):
        with torch.autocast("cpu", torch.bfloat16, enabled=use_autocast):
            loss = head(embeddings, torch.arange(4))
            return loss, torch.autograd.grad(loss, head.weight)

    torch.testing.assert_close(compute_loss_and_gradient(True), compute_loss_and_gradient(False), rtol=0, atol=0)


def test_adaface_statistics_are_not_updated_by_nan_or_in_eval_mode():
    head = MarginHead(EMBEDDING_SIZE, CLASS_COUNT, "adaface")
    labels = torch.arange(4)
    head(torch.full((4, EMBEDDING_SIZE), torch.nan), labels)
    head.eval()
    head(torch.randn(4, EMBEDDING_SIZE), labels)
    assert head.margin.norm_mean == 20
    assert head.margin.norm_deviation == 100


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MarginHead(8, 5, "arc"), "Did you mean 'arcface'"),
        (lambda: MarginHead(8, 5, sample_rate=2), "from 0 to 1"),
        (lambda: MarginHead(8, 5)(torch.ones(2, 9), torch.arange(2)), r"shape \(N, 8\), received \(2, 9\)"),
        (lambda: MarginHead(8, 5)(torch.ones(2, 8), torch.arange(3)), r"shape \(2,\), received \(3,\)"),
        (lambda: MarginHead(8, 5)(torch.ones(2, 8), torch.tensor([0, 5])), "0 to 4, received 5"),
    ],
)
def test_invalid_input_raises_descriptive_error(call, message):
    with pytest.raises(DArFaceError, match=message):
        call()
