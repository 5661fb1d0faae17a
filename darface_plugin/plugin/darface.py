"""`DArFace`, which attaches the method (Gulshad and Aldahlawi, arXiv 2505.08423) to an existing training loop."""

from __future__ import annotations

import atexit
import copy
import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from darface_plugin._utils import distributed
from darface_plugin.errors import DArFaceError, make_input_error
from darface_plugin.method.deformer import AdversarialDeformer
from darface_plugin.method.normalization import check_pixel_range
from darface_plugin.method.search import check_autograd
from darface_plugin.method.tensors import check_images, check_labels
from darface_plugin.method.views import HeadLoss, Views, list_statistic_names, sample_view_parameters
from darface_plugin.plugin.anchoring import Anchoring
from darface_plugin.plugin.batch_norm import BatchNormGuard, count_trained_batches
from darface_plugin.plugin.hooks import PicklableHook, register_metadata_hooks
from darface_plugin.plugin.monitor import Monitor, drop_unmeasured
from darface_plugin.plugin.objective import ConsistencyLoss, Objective, PendingStep
from darface_plugin.plugin.options import attached_heads, get_stages, make_adapter, make_curriculum, resolve_options
from darface_plugin.plugin.verification import DirectionVerifier, EmbeddingSelector
from darface_plugin.speed.augmenter import Augmenter

logger = logging.getLogger("darface")

METADATA_KEY = "darface"


class DArFace:
    """Adds DArFace to a training loop. Call `attach` once before the loop, and `augment` at the start of each step.

    The constructor takes the arguments of `attach`. A pickled or copied instance attaches itself to the copies of its
    modules when it is first used.

    Attributes:
        config: The resolved settings.
        deformer: The deformer that makes the views.
        index: For each image of the last augmented batch, its index in the loaded batch.
    """

    def __init__(
        self,
        backbone: nn.Module | Sequence[nn.Module],
        head: nn.Module,
        cfg: Any = None,
        *,
        total_steps: int | None = None,
        anchor: nn.Module | None = None,
        search_loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        embedding_selector: Callable[[Any], Tensor] | None = None,
        deformer: AdversarialDeformer | None = None,
        consistency_loss: ConsistencyLoss | None = None,
    ) -> None:
        stages = get_stages(backbone)
        options = resolve_options(cfg, total_steps, deformer, consistency_loss)
        config = options.darface
        adapter = make_adapter(head, config)
        self.deformer = options.deformer
        self.deformer.configure(config)
        self.config = config
        self.index: Tensor | None = None
        self._options = options
        self._adapter = adapter
        self._backbone = nn.Sequential(*stages) if len(stages) > 1 else stages[0]
        self._rank = distributed.get_rank()
        self._step: int | None = None
        self._metrics: dict[str, Tensor] = {}
        self._has_loaded_state = False

        if anchor is None and options.init_from:
            from darface_plugin.models.weights import load_weights  # Deferred: it imports OpenCV.

            load_weights(self._backbone, options.init_from)
            anchor = copy.deepcopy(self._backbone) if config.anchor_weight else None
        self._anchoring = Anchoring(anchor, stages, adapter) if anchor is not None and config.anchor_weight else None
        self._is_inactive = config.is_off and self._anchoring is None
        self._copy_arguments = {
            "backbone": stages,
            "head": head,
            "cfg": options._replace(init_from=None)._asdict(),
            "anchor": anchor,
            "search_loss": search_loss,
            "embedding_selector": embedding_selector,
        }

        self._curriculum = make_curriculum(config, options.total_step, is_trained=self._anchoring is not None)
        self._monitor = Monitor(options.frequent, options.output)
        self._selector = EmbeddingSelector(stages[-1], adapter.embedding_widths, embedding_selector)
        self._uses_search = bool(config.calls_network and config.ratios[1])
        self._verifier = DirectionVerifier(adapter, search_loss, self._uses_search)
        head_loss = HeadLoss(self._compute_direction, self._compare_candidates)
        self._augmenter = Augmenter(self.deformer, self._backbone, self._selector, head_loss)
        self._batch_norm_guard = BatchNormGuard(self._backbone)
        self._objective: Objective | None = Objective(
            config, adapter, options.consistency_loss, self._observe_head_call, self._record_step
        )
        self._handles = []
        if self._is_inactive:
            self._selector.remove_hook()
        else:
            self._handles.append(head.register_forward_hook(PicklableHook(self._end_forward)))
            self._handles += register_metadata_hooks(adapter.head, self._save_metadata, self._load_metadata)
        attached_heads.add(adapter.head)
        if self._rank == 0:
            changes = "".join(f", {name}={value}" for name, value in config.get_changes().items())
            logger.info("DArFace: recipe=%s%s", config.recipe, changes)

    @classmethod
    def attach(
        cls,
        backbone: nn.Module | Sequence[nn.Module],
        head: nn.Module,
        cfg: Any = None,
        *,
        total_steps: int | None = None,
        anchor: nn.Module | None = None,
        search_loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        embedding_selector: Callable[[Any], Tensor] | None = None,
        deformer: AdversarialDeformer | None = None,
        consistency_loss: ConsistencyLoss | None = None,
    ) -> DArFace:
        """Register hooks on `head`, so that the loss of an augmented batch becomes the full DArFace objective.

        Args:
            backbone: Maps images to embeddings, alone or in a tuple, list or dict. It may be wrapped in DDP. A list
                of modules is applied in sequence.
            head: Holds the class centres, takes the embeddings as a positional argument, and returns the loss or the
                logits. With logits, also call `finish`. It may be wrapped in DDP.
            cfg: A DArFaceConfig, a mapping of settings, or the host's config, from which `darface`, `seed`,
                `total_step`, `init_from`, `frequent`, `output`, `deformer` and `consistency_loss` are read.
            total_steps: The length of the run, for `curriculum="steps"` and for the warning of a weak curriculum.
            anchor: A trained backbone whose embeddings the run stays close to.
            search_loss: Maps embeddings and labels to the loss that the search increases. It may call `head`, whose
                state is restored afterwards. By default the loss is inferred, and verified in the first step.
            embedding_selector: Maps the backbone's output to the head's input. By default that tensor is identified
                in the first step.
            deformer: Makes the views. The settings that it was given are added to those of `cfg`.
            consistency_loss: Maps the embeddings of the global and of the local views to a scalar, in place of
                ContrastiveConsistencyLoss.

        Returns:
            The attached instance.

        Raises:
            DArFaceError: If a setting is invalid, or `head` has no class centres or already has an instance attached.
        """
        return cls(
            backbone,
            head,
            cfg,
            total_steps=total_steps,
            anchor=anchor,
            search_loss=search_loss,
            embedding_selector=embedding_selector,
            deformer=deformer,
            consistency_loss=consistency_loss,
        )

    def augment(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Convert a loaded batch to a DArFace batch. All ranks must call it together.

        Args:
            images: Floating-point images (N, 3, H, W). They are not modified.
            labels: Class indices (N,) or (N, 1).

        Returns:
            Images and labels of the same shapes on the head's device, ordered clean, global, local.

        Raises:
            DArFaceError: If the batch is invalid, the instance is detached, the previous batch was trained on without
                `finish`, or the search direction cannot be verified for this head.
        """
        if self._objective is None:
            raise make_input_error("augment", "an attached DArFace", "a detached one", "Call DArFace.attach again.")
        check_images(images)
        check_labels(labels, len(images))
        step = self.step
        if self._is_inactive:
            self.index = torch.arange(len(images), device=images.device)
            self.step = step + 1
            return images, labels

        check_autograd()
        self._objective.discard_step()
        self._verify_head()
        label_shape = labels.shape
        device = self._adapter.matrix.device
        images = images.detach().to(device, non_blocking=True)
        labels = labels.flatten().to(device, torch.long, non_blocking=True)
        if self.index is None:
            self._prepare_first_step(images)

        anchors = self._compute_anchors(images, labels)
        strength = self._curriculum.get_strength(step, device)
        batch, group_sizes = self._make_batch(images, labels, strength, step)
        self.index = batch.source_indices
        self.step = step + 1
        self._objective.begin_step(
            PendingStep(
                batch,
                group_sizes,
                anchors=None if anchors is None else anchors.index_select(0, batch.source_indices),
                progress=strength if self._curriculum.follows_progress else None,
            )
        )
        return batch.images, batch.labels.view(label_shape)

    def finish(self, loss: Tensor) -> Tensor:
        """Complete the objective, if the head returns logits.

        Args:
            loss: The mean classification loss of the augmented batch, before any gradient scaling.

        Returns:
            The full objective, or `loss` itself if the head has already returned that.

        Raises:
            DArFaceError: If `loss` is not a scalar.
        """
        return self._objective.finish(loss) if self._objective else loss

    def detach(self) -> None:
        """Remove the hooks, and restore the modes of the backbone's BatchNorm layers."""
        if self._objective is None:
            return
        self._objective.remove_hooks()
        self._objective = None
        for handle in self._handles:
            handle.remove()
        self._selector.remove_hook()
        self._augmenter.restore_backbone()
        if self._anchoring:
            self._anchoring.unfreeze_batch_norms()
        self._monitor.close()
        atexit.unregister(self._curriculum.check_final_strength)
        if self._rank == 0:
            self._curriculum.check_final_strength()
        attached_heads.discard(self._adapter.head)

    @property
    def metrics(self) -> dict[str, float]:
        """The last step's loss terms, and its statistics of the search and the curriculum. It causes a host sync."""
        return drop_unmeasured({name: float(value) for name, value in self._metrics.items()})

    @property
    def step(self) -> int:
        """The number of steps so far. With the seed and the rank, it determines all of a step's randomness.

        Unless it is set, it starts from the batch count of the backbone's last BatchNorm, so it is correct in a loop
        that loads a checkpoint after `attach`.
        """
        return count_trained_batches(dict(self._backbone.named_buffers())) if self._step is None else self._step

    @step.setter
    def step(self, step: int) -> None:
        self._attach_copy()
        self._step = step

    def state_dict(self) -> dict[str, Any]:
        """Return the state that a resumed run needs. A head's state dict saved with torch.save carries it too.

        Returns:
            Plain Python values, which are equal on all ranks.
        """
        return {
            "step": int(self.step),
            "curriculum": self._curriculum.state_dict(),
            "embedding_index": self._selector.index,
            "is_head_trained": self._anchoring.is_head_trained if self._anchoring else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the state of a run. It takes precedence over the state in a head's state dict.

        Args:
            state: The result of `state_dict`, or only its `step` for a run of release 0.2.0 or earlier.
        """
        self.step = state["step"]
        self._restore_state(state)
        self._has_loaded_state = True

    def __getstate__(self) -> dict[str, Any]:
        if "_copy_state" in vars(self):
            return vars(self)
        return {"_copy_state": (self._copy_arguments, self.state_dict(), self._objective is None)}

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__"):
            self._attach_copy()
        return object.__getattribute__(self, name)

    def _attach_copy(self) -> None:
        """Complete a copy. Unpickling cannot do so, because the modules may be restored after this instance."""
        if "_copy_state" not in vars(self):
            return
        arguments, state, is_detached = vars(self).pop("_copy_state")
        DArFace.__init__(self, **arguments)
        self.step = state["step"]
        self._restore_state(state)
        if is_detached:
            self.detach()

    def _restore_state(self, state: Mapping[str, Any]) -> None:
        if "curriculum" in state:
            self._curriculum.load_state_dict(state["curriculum"])
        if state.get("embedding_index") is not None:
            self._selector.index = state["embedding_index"]
        if self._anchoring:
            self._anchoring.is_head_trained = state.get("is_head_trained", False)

    def _save_metadata(self, metadata: dict[str, Any]) -> None:
        metadata[METADATA_KEY] = self.state_dict()

    def _load_metadata(self, metadata: Mapping[str, Any]) -> None:
        if self._has_loaded_state:
            return
        if METADATA_KEY in metadata:
            self._restore_state(metadata[METADATA_KEY])
            if self.index is not None:  # The loop returns to an earlier step, as a learning rate finder does.
                self.step = metadata[METADATA_KEY]["step"]
        elif "version" in metadata and "curriculum" not in self.config.explicit_settings and self.step > 0:
            # torch's own metadata is intact and ours is absent, so an earlier release or the plain host saved it.
            self._use_step_ramp("the loaded head has no curriculum state")

    def _use_step_ramp(self, reason: str) -> None:
        if self._curriculum.follows_progress and self._rank == 0:
            logger.info("DArFace: the run uses curriculum='steps', because %s.", reason)
        self._curriculum.follows_progress = False

    def _prepare_first_step(self, images: Tensor) -> None:
        check_pixel_range(images, self.config.pixel_mean, self.config.pixel_std)
        self.config.make_splitter().sizes(len(images))
        self._batch_norm_guard.repair_statistics()  # Records the finite values, after any checkpoint has been loaded.
        self.deformer.to(images.device)
        if self._rank == 0:
            self._monitor.write_preview(images, self.deformer)
            atexit.register(self._curriculum.check_final_strength)

    def _verify_head(self) -> None:
        self._verifier.verify_direction()
        if self._verifier.has_valid_centres is False:
            self._use_step_ramp("measuring progress needs a head with one centre per class")

    def _compute_anchors(self, images: Tensor, labels: Tensor) -> Tensor | None:
        if self._anchoring is None:
            return None
        self._anchoring.freeze_batch_norms()
        anchors = self._selector(self._anchoring.run_anchor_model(images))
        if self._selector.is_ambiguous:
            return None
        self._anchoring.imprint_centres(anchors, labels, self._verifier.has_valid_centres)
        return anchors

    def _make_batch(
        self, images: Tensor, labels: Tensor, strength: Tensor, step: int
    ) -> tuple[Views, tuple[int, int, int]]:
        """Return the augmented batch, and its numbers of clean images, global views and local views."""
        try:
            group_sizes = self.config.make_splitter().sizes(len(images))
        except DArFaceError:  # An incomplete last batch that is too small to split stays unchanged.
            indices = torch.arange(len(images), device=images.device)
            is_unchanged = torch.ones_like(indices, dtype=torch.bool)
            return Views(images, labels, indices, strength.new_zeros(0), is_unchanged), (len(images), 0, 0)

        digest = hashlib.sha256(f"{self._options.seed} {self._rank} {step}".encode()).digest()
        generator = torch.Generator().manual_seed(int.from_bytes(digest[:7], "little"))
        samples = sample_view_parameters(self.deformer, len(images), generator, images.device)
        search = self.config.search_during_ramp or self._curriculum.get_ramp_strength(step) == 1
        batch = self._augmenter(
            images,
            labels,
            samples,
            strength,
            search=search,
            skip_images=self._curriculum.follows_progress,
            measures_gain=self.config.search and self._monitor.is_gain_due(step + 1),
        )
        return batch, group_sizes

    def _compute_direction(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        direction = self._verifier.loss.compute_direction(embeddings, labels)
        return direction * torch.nan if self._selector.is_ambiguous else direction  # NaN selects a random direction.

    def _compare_candidates(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        losses = self._verifier.loss.compare_candidates(embeddings, labels)
        return losses * torch.nan if self._selector.is_ambiguous else losses

    def _observe_head_call(self, args: tuple, kwargs: dict, embeddings: Tensor, labels: Tensor) -> tuple:
        if self._uses_search or self._anchoring:
            self._selector.verify_head_input(embeddings)
        else:
            self._selector.remove_hook()
        return self._verifier.observe_call(args, kwargs, embeddings, labels)

    def _end_forward(self, head: nn.Module, inputs: tuple, output: Any) -> None:
        self._batch_norm_guard.repair_statistics()
        self._augmenter.restore_layers()

    def _record_step(self, step: PendingStep) -> None:
        self._metrics = dict(step.metrics)
        if len(step.batch.statistics):
            statistics = distributed.all_reduce_sum_(step.batch.statistics.clone()) / distributed.get_world_size()
            self._metrics.update(zip(list_statistic_names(self.deformer), statistics))
        if not torch.is_grad_enabled():
            return
        if step.progress is not None and step.embeddings is not None:
            batch = step.batch
            self._curriculum.update(self._adapter, step.embeddings, batch.labels, batch.is_unchanged, self.step)
            self._metrics.update(strength=step.progress, accuracy=self._curriculum.accuracy)
        if self._rank == 0:
            self._monitor.record_metrics(self.step, self._metrics)
            self._curriculum.check_strength(self.step, self._options.total_step)
