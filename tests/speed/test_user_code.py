"""Tuning gives the loss and the gradients of `tune=False`, for unusual backbones and loops.

The runs are in float64, where a tolerance of 1e-8 separates rounding from any other difference.
"""

import copy
from functools import partial
from types import MethodType

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parameters_to_vector, parametrizations
from torch.utils.checkpoint import checkpoint

from darface_plugin import DArFace, DArFaceConfig, MarginHead
from darface_plugin.models.small import SmallNet
from darface_plugin.speed import winograd
from darface_plugin.speed.backbones import make_tuned_copy, tune_backbone
from tests.support import make_smooth_images

pytestmark = pytest.mark.filterwarnings("ignore:.*(weight_norm|autocast|use_reentrant|CUDA is not|requires_grad=True)")

EMBEDDING_SIZE = 16
BATCH_SIZE = 5
CUSTOM_NODE_NAMES = {"_PReLUBackward", "_TrainingBatchNormBackward", "_ConvolutionBackward"}


@pytest.fixture(autouse=True)
def use_winograd_in_small_networks(monkeypatch):
    for name in ("MIN_CHANNEL_COUNT", "MIN_BATCH_SIZE", "MIN_CHANNELS_PER_BATCH"):
        monkeypatch.setattr(winograd, name, 1)
    monkeypatch.setattr(winograd, "MAX_THREAD_COUNT", torch.get_num_threads())


def make_network(network_class=SmallNet):
    """Return a recognized network that has each of the replaced layers."""
    network = network_class(width=4, embedding_size=EMBEDDING_SIZE)
    network.trunk[5] = nn.PReLU(4)
    return network


def compute_loss(network, head, images, labels):
    return head(network(images), labels)


def run_checkpointed(network, head, images, labels, use_reentrant):
    return head(checkpoint(network, images.requires_grad_(use_reentrant), use_reentrant=use_reentrant), labels)


def add_input_penalty(network, head, images, labels):
    embeddings = network(images.requires_grad_())
    (gradient,) = torch.autograd.grad(embeddings.sin().sum(), images, create_graph=True)
    return head(embeddings, labels) + gradient.view(len(images), -1).norm(dim=1).mean()


def add_weight_penalty(network, head, images, labels):
    embeddings = network(images)
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(embeddings.sin().sum(), weights, create_graph=True)
    return head(embeddings, labels) + parameters_to_vector(gradients).norm()


def add_penalty_in_eval_mode(network, head, images, labels):
    return add_input_penalty(network.eval().requires_grad_(False), head, images, labels)


def add_second_forward_pass(network, head, images, labels):
    mirrored_embeddings = network(images.flip(3))
    return head(network(images), labels) + mirrored_embeddings.sin().sum() + network(images).cos().sum()


def run_retained_backward_pass(network, head, images, labels):
    embeddings = network(images)
    embeddings.sin().sum().backward(retain_graph=True)
    return head(embeddings, labels)


def add_batched_gradients(network, head, images, labels):
    embeddings = network(images.requires_grad_())
    directions = torch.randn(2, *embeddings.shape, dtype=embeddings.dtype)
    (gradients,) = torch.autograd.grad(embeddings, images, directions, retain_graph=True, is_grads_batched=True)
    return head(embeddings, labels) + gradients.norm()


def add_per_sample_gradients(network, head, images, labels):
    def compute_sample_loss(weights, image):
        return torch.func.functional_call(network, weights, image[None]).sin().sum()

    network.eval()
    gradients = torch.vmap(torch.func.grad(compute_sample_loss), (None, 0))(dict(network.named_parameters()), images)
    return head(network.train()(images), labels) + sum(gradient.norm() for gradient in gradients.values())


def run_with_other_weights(network, head, images, labels):
    weights = {name: weight * 0.9 for name, weight in network.named_parameters()}
    return head(torch.func.functional_call(network, weights, images), labels)


def add_directional_derivative(network, head, images, labels):
    with forward_ad.dual_level():
        derivative = forward_ad.unpack_dual(network(forward_ad.make_dual(images, images.flip(3)))).tangent
    return head(network(images), labels) + derivative.detach().norm()


def run_with_saved_tensor_hooks(network, head, images, labels):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        return head(network(images), labels)


def add_view_of_images(network, head, images, labels):
    return head(network(images), labels) + images.view(len(images), -1).mean()


def run_layers_separately(network, head, images, labels):
    features = next(network.children())(images) if isinstance(network, SmallNet) else images
    return features.view(len(images), -1).sin().mean() + head(network(images), labels)


def run_with_late_hook(network, head, images, labels):
    layer = next(layer for layer in network.modules() if isinstance(layer, nn.PReLU))
    with layer.register_forward_hook(lambda _, inputs, output: output.view(-1).tanh().view_as(output)):
        return head(network(images), labels)


LOOPS = {
    "plain": compute_loss,
    "checkpoint": partial(run_checkpointed, use_reentrant=False),
    "reentrant checkpoint": partial(run_checkpointed, use_reentrant=True),
    "input penalty": add_input_penalty,
    "weight penalty": add_weight_penalty,
    "frozen penalty": add_penalty_in_eval_mode,
    "second forward pass": add_second_forward_pass,
    "retain_graph": run_retained_backward_pass,
    "batched gradients": add_batched_gradients,
    "forward mode": add_directional_derivative,
    "saved tensor hooks": run_with_saved_tensor_hooks,
    "view of images": add_view_of_images,
    "separate layers": run_layers_separately,
    "late hook": run_with_late_hook,
}
if torch.__version__ >= "2":
    LOOPS.update({"vmap of grad": add_per_sample_gradients, "functional_call": run_with_other_weights})


class CheckpointedNet(SmallNet):
    use_reentrant = False

    def forward(self, images):
        if self.use_reentrant and not self.training:  # As in the host's networks.
            return super().forward(images)
        features = self.trunk[:3](images)
        return self.embed(checkpoint(self.trunk[3:], features, use_reentrant=self.use_reentrant))


class ReentrantNet(CheckpointedNet):
    use_reentrant = True


class ViewingNet(SmallNet):
    def forward(self, images):
        features = self.trunk(images)
        return self.embed(features.view(len(images), -1) if self.training else features)


class Wrapper(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images):
        scale = images.view(len(images), -1).std(1, keepdim=True)
        return checkpoint(self.network, images, use_reentrant=False) + scale * self.network(images)


def view_features(layer, features):
    return (features.view(-1) * 2).view_as(features)


def share_layers(network):
    network.trunk[4] = network.trunk[1]
    network.trunk[2] = network.trunk[5]


def register_hooks(network):
    network.trunk[1].register_forward_hook(lambda layer, inputs, output: view_features(layer, output))
    network.trunk[5].register_full_backward_hook(
        lambda _, gradients, __: (gradients[0].view(-1).view_as(gradients[0]),)
    )


def freeze_parts(network):
    network.trunk[:2].requires_grad_(False)
    network.trunk[5].requires_grad_(False)
    network.trunk[7].weight.requires_grad_(False)
    network.trunk[9].requires_grad_(False)
    network.trunk[10].requires_grad_(False).eval()


def replace_batch_norms(network):
    network.trunk[1] = nn.BatchNorm2d(4, affine=False)
    network.trunk[4] = nn.BatchNorm2d(4, track_running_stats=False)
    network.trunk[7].momentum = None


MODIFICATIONS = {
    "shared layers": share_layers,
    "hooks": register_hooks,
    "weight hook": lambda network: network.trunk[9].weight.register_hook(lambda gradient: gradient * 2),
    "frozen parts": freeze_parts,
    "other batch norms": replace_batch_norms,
    "parametrization": lambda network: parametrizations.spectral_norm(network.trunk[9]),
    "weight_norm": lambda network: nn.utils.weight_norm(network.trunk[9]),
    "dropout": lambda network: network.trunk.append(nn.Dropout(0.2)),
    "in-place layer": lambda network: network.trunk.insert(5, nn.Hardtanh(inplace=True)),
    "replaced forward": lambda network: setattr(network.trunk[2], "forward", MethodType(view_features, network)),
}


def run_steps(make_backbone, run_loop, tune, prepare=None, uses_backward=True):
    """Return the losses, gradients and buffers of two steps. `prepare` is applied to a tuned run's new backbone."""
    torch.manual_seed(0)
    backbone = make_backbone(prepare if tune and prepare else lambda network: network).double()
    head = MarginHead(EMBEDDING_SIZE, BATCH_SIZE).double()
    darface = DArFace.attach(backbone, head, DArFaceConfig(ramp=0, tune=tune))
    results = []
    for step in range(2):
        batch = darface.augment(
            make_smooth_images(BATCH_SIZE, seed=step, dtype=torch.float64), torch.arange(BATCH_SIZE)
        )
        loss = run_loop(backbone, head, *batch)
        leaves = [tensor for tensor in (batch[0], *backbone.parameters(), head.weight) if tensor.requires_grad]
        if uses_backward:
            loss.backward()
        gradients = [leaf.grad for leaf in leaves] if uses_backward else torch.autograd.grad(loss, leaves)
        results.append({"loss": loss, "gradients": gradients, "buffers": dict(backbone.named_buffers())})
    return results


def assert_tuning_changes_nothing(make_backbone, run_loop, **options):
    actual = run_steps(make_backbone, run_loop, tune=True, **options)
    expected = run_steps(make_backbone, run_loop, tune=False, **options)
    torch.testing.assert_close(actual, expected, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("loop_name", LOOPS)
def test_recognized_network_in_unusual_loop(loop_name):
    assert_tuning_changes_nothing(lambda prepare: make_network(), LOOPS[loop_name])


@pytest.mark.parametrize("run_loop", [add_input_penalty, add_weight_penalty])
def test_penalty_that_autograd_grad_differentiates(run_loop):
    assert_tuning_changes_nothing(lambda prepare: make_network(), run_loop, uses_backward=False)


@pytest.mark.parametrize("loop_name", ["checkpoint", "input penalty", "batched gradients", "forward mode"])
def test_backbone_of_darface_train_in_unusual_loop(loop_name):
    assert_tuning_changes_nothing(lambda prepare: prepare(make_network()), LOOPS[loop_name], prepare=tune_backbone)


def copy_with_tuning(network):
    return make_tuned_copy(network, torch.device("cpu"))[0]


@pytest.mark.parametrize("network_class", [CheckpointedNet, ReentrantNet, ViewingNet])
@pytest.mark.parametrize("prepare", [None, copy_with_tuning])
def test_subclass(network_class, prepare):
    assert_tuning_changes_nothing(lambda prepare: prepare(make_network(network_class)), compute_loss, prepare=prepare)


@pytest.mark.parametrize("prepare", [None, copy_with_tuning])
def test_recognized_network_inside_another_module(prepare):
    assert_tuning_changes_nothing(lambda prepare: prepare(Wrapper(make_network())), compute_loss, prepare=prepare)


@pytest.mark.parametrize("modification", MODIFICATIONS)
@pytest.mark.parametrize(("prepare", "run_loop"), [(None, add_weight_penalty), (tune_backbone, compute_loss)])
def test_modified_network(modification, prepare, run_loop):
    def make_backbone(prepare):
        network = prepare(make_network().double())
        MODIFICATIONS[modification](network)
        return network

    assert_tuning_changes_nothing(make_backbone, run_loop, prepare=prepare)


def find_custom_nodes(output):
    """Return the names of this package's backward passes in the autograd graph of `output`."""
    nodes = {output.grad_fn}
    pending_nodes = [output.grad_fn]
    while pending_nodes:
        next_nodes = {node for node, _ in pending_nodes.pop().next_functions if node is not None} - nodes
        nodes |= next_nodes
        pending_nodes += next_nodes
    return {type(node).__name__ for node in nodes} & CUSTOM_NODE_NAMES


def run_attached_forward_pass(network):
    head = MarginHead(EMBEDDING_SIZE, BATCH_SIZE)
    darface = DArFace.attach(network, head)
    images, labels = darface.augment(make_smooth_images(BATCH_SIZE), torch.arange(BATCH_SIZE))
    embeddings = network(images)
    head(embeddings, labels)
    return embeddings


def test_recognized_network_is_tuned_only_during_a_step():
    network = make_network()
    assert find_custom_nodes(run_attached_forward_pass(network)) == CUSTOM_NODE_NAMES
    assert not any("forward" in vars(layer) or layer._forward_pre_hooks for layer in network.modules())


@pytest.mark.parametrize("prepare", [tune_backbone, copy_with_tuning])
def test_tuned_network_and_its_copy_stay_tuned(prepare):
    network = prepare(make_network())
    run_attached_forward_pass(network)
    for tuned in (network, copy.deepcopy(network)):
        assert find_custom_nodes(tuned(make_smooth_images(2))) == CUSTOM_NODE_NAMES


def execute_file(path):
    namespace = {"__name__": path.stem}
    exec(compile(path.read_text(), str(path), "exec"), namespace)
    return namespace


def make_iresnet(path):
    """Return the host's iresnet narrowed to 4 channels, and the globals of its module."""
    namespace = execute_file(path)
    network = namespace["IResNet"](namespace["IBasicBlock"], [1, 1, 1, 1], dropout=0.1, num_features=EMBEDDING_SIZE)
    network.inplanes = 4
    for index in range(1, 5):
        setattr(network, f"layer{index}", network._make_layer(namespace["IBasicBlock"], 4, 2, stride=2))
    network.conv1 = nn.Conv2d(3, 4, 3, padding=1)
    network.bn1 = nn.BatchNorm2d(4)
    network.prelu = nn.PReLU(4)
    network.bn2 = nn.BatchNorm2d(4)
    network.fc = nn.Linear(4 * network.fc_scale, EMBEDDING_SIZE)
    return network, namespace


@pytest.mark.upstream
@pytest.mark.parametrize("loop_name", ["checkpoint", "weight penalty"])
def test_host_iresnet_in_unusual_loop(upstream, loop_name):
    assert_tuning_changes_nothing(lambda prepare: make_iresnet(upstream / "backbones/iresnet.py")[0], LOOPS[loop_name])


@pytest.mark.upstream
def test_only_unmodified_host_networks_are_tuned(upstream, tmp_path):
    path = upstream / "backbones/iresnet.py"
    network, namespace = make_iresnet(path)
    assert find_custom_nodes(run_attached_forward_pass(network)) == CUSTOM_NODE_NAMES
    namespace["using_ckpt"] = True
    assert not find_custom_nodes(run_attached_forward_pass(network))

    network, _ = make_iresnet(path)
    block_class = type(network.layer1[0])
    block_class.forward = lambda block, features: block.forward_impl(features)
    assert not find_custom_nodes(run_attached_forward_pass(network))

    edited_path = tmp_path / "iresnet.py"
    edited_path.write_text(path.read_text().replace("out += identity", "out = out + identity"))
    assert not find_custom_nodes(run_attached_forward_pass(make_iresnet(edited_path)[0]))


@pytest.mark.upstream
def test_host_mobilefacenet_is_tuned_unless_it_rejects_channels_last(upstream):
    network_class = execute_file(upstream / "backbones/mobilefacenet.py")["MobileFaceNet"]
    network = network_class(num_features=EMBEDDING_SIZE, blocks=(1, 1, 1, 1), scale=1)
    assert find_custom_nodes(run_attached_forward_pass(network))
    network.features.layers[0] = nn.Identity()
    network.features.layers[2] = nn.Linear(512 * 49, EMBEDDING_SIZE)
    assert not find_custom_nodes(run_attached_forward_pass(network))
