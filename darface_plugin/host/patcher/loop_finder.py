"""Finds a script's training loop, and the insertion points and arguments of the DArFace lines."""

from __future__ import annotations

import ast
from typing import NamedTuple

from darface_plugin.errors import DArFaceError
from darface_plugin.host.patcher.dataflow import (
    Scope,
    TrainingStep,
    contains_call,
    find_assigned_names,
    find_attribute_owners,
    find_loaded_names,
    find_training_steps,
    get_variable_name,
    iterate_assignments,
    walk_nodes,
)

_ORDER_INDEPENDENT_ATTRIBUTES = ("size", "shape", "device", "dtype")
_CONFIG_NAMES = ("cfg", "config")
_TOTAL_STEPS_NAMES = ("total_step", "total_steps", "max_steps")


class CallArguments(NamedTuple):
    """The source text of the inserted calls' arguments, with the script's own variable names."""

    attach: str
    batch: str
    loss: str | None
    """The argument of `finish`, or None if the head computes the loss."""


class InsertionPoints(NamedTuple):
    """The statements next to which the lines are inserted."""

    arguments: CallArguments
    before_import: ast.stmt
    before_attach: ast.stmt
    before_augment: ast.stmt
    after_loss: ast.stmt | None


class UnpatchableScriptError(DArFaceError):
    """The script has no loop that is safe to patch. The message describes what was found instead.

    Attributes:
        remedy: What the user must do in addition to inserting the lines manually.
        arguments: The arguments for those lines, if the loop was identified.
    """

    def __init__(self, received: str, remedy: str = "") -> None:
        super().__init__(received)
        self.remedy = remedy
        self.arguments: CallArguments | None = None


def find_insertion_points(tree: ast.Module) -> InsertionPoints:
    """Return the insertion points for the script `tree`, or raise UnpatchableScriptError."""
    scope, step = _find_only_step(tree)
    config_name, total_steps_name = _find_config_names(scope, step)
    arguments = _format_arguments(step, config_name, total_steps_name)
    try:
        _check_step(step)
        before_attach = _find_attach_point(scope, step, {config_name, total_steps_name})
        return InsertionPoints(
            arguments=arguments,
            before_import=_find_import_point(tree, before_attach),
            before_attach=before_attach,
            before_augment=_find_augment_point(step),
            after_loss=step.loss_statement,
        )
    except UnpatchableScriptError as error:
        error.arguments = arguments
        raise


def _find_only_step(tree: ast.Module) -> tuple[Scope, TrainingStep]:
    """Return the script's only training step, with the module or function that contains it."""
    candidates: list[tuple[Scope, TrainingStep]] = []
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, ast.FunctionDef)):
            candidates += [(node, step) for step in find_training_steps(node)]
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        line_numbers = ", ".join(str(step.loop.lineno) for _, step in candidates)
        raise UnpatchableScriptError(f"{len(candidates)} such loops, on lines {line_numbers}")

    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    backward_lines = [attribute.lineno for attribute in attributes if attribute.attr == "backward"]
    if not backward_lines:
        raise UnpatchableScriptError("no backward pass in this file")
    raise UnpatchableScriptError(f"a backward pass on line {min(backward_lines)} whose loss has another form")


def _find_config_names(scope: Scope, step: TrainingStep) -> tuple[str | None, str | None]:
    """Return the name of the script's config and, unless the config holds it, that of the total step count."""
    loop_line = step.loop.lineno
    earlier_nodes = [node for node in walk_nodes(scope.body) if getattr(node, "lineno", loop_line) < loop_line]
    total_step_owners = [
        get_variable_name(node.value)
        for node in earlier_nodes
        if isinstance(node, ast.Attribute) and node.attr == "total_step"
    ]
    get_config_targets = [
        get_variable_name(target)
        for target, value in iterate_assignments(scope.body)
        if contains_call([value], "get_config")
    ]
    loaded_names = find_loaded_names(scope.body)
    candidates = [*total_step_owners, *get_config_targets, *_CONFIG_NAMES]
    config_name = next((name for name in candidates if name in loaded_names), None)
    if total_step_owners:
        return config_name, None
    assigned_names = find_assigned_names(earlier_nodes)
    total_steps_name = next((name for name in _TOTAL_STEPS_NAMES if name in assigned_names), None)
    return config_name, total_steps_name


def _format_arguments(step: TrainingStep, config_name: str | None, total_steps_name: str | None) -> CallArguments:
    """Build the source text of the arguments of `attach`, `augment` and `finish`."""
    backbone = ", ".join(step.backbone_names)
    if len(step.backbone_names) > 1:
        backbone = f"[{backbone}]"
    attach_arguments = [backbone, step.head_name]
    if config_name:
        attach_arguments.append(config_name)
    if total_steps_name:
        attach_arguments.append(f"total_steps={total_steps_name}")
    loss_name = None
    if step.loss_statement:
        loss_name = _get_target_name(step.loss_statement) or "loss"
    return CallArguments(", ".join(attach_arguments), f"{step.images_name}, {step.labels_name}", loss_name)


def _get_target_name(statement: ast.stmt) -> str:
    """Return the first variable that `statement` assigns, or "" if its first target is not a plain variable."""
    targets = [target for target, _ in iterate_assignments([statement])]
    return get_variable_name(targets[0]) if targets else ""


def _check_step(step: TrainingStep) -> None:
    """Raise UnpatchableScriptError if the inserted lines would not see the images or the loss that are trained on."""
    for target, value in iterate_assignments(step.loop.body):
        if isinstance(value, ast.Call) and step.images_name in find_assigned_names([target]):
            arguments = [*value.args, *(keyword.value for keyword in value.keywords)]
            if step.backbone_names[0] in map(ast.unparse, arguments):
                raise UnpatchableScriptError(
                    f"a loop that already warps its batch with the backbone, on line {value.lineno}",
                    "Remove that line first, or both methods would warp the batch.",
                )
    if step.inline_transform_line:
        raise UnpatchableScriptError(
            f"a batch that is transformed inside the call on line {step.inline_transform_line}",
            "First assign the transformed batch to a variable, and pass that to augment.",
        )
    if step.loss_statement:
        loss_value = getattr(step.loss_statement, "value", None)
        is_scaled = isinstance(loss_value, ast.BinOp) and isinstance(loss_value.op, (ast.Div, ast.Mult))
        if is_scaled or not _get_target_name(step.loss_statement):
            raise UnpatchableScriptError(
                f"a loss that is not assigned to a variable, or is scaled first, on line {step.loss_statement.lineno}",
                "First assign the criterion's unscaled result to a variable, and pass that to finish.",
            )


def _find_augment_point(step: TrainingStep) -> ast.stmt:
    """Return the first statement of the loop body after all those that reassign or skip the batch."""
    body = step.loop.body
    batch_names = {step.images_name, step.labels_name}
    backbone_name = step.backbone_names[0]
    forward_indices = [index for index, statement in enumerate(body) if contains_call([statement], backbone_name)]
    augment_index = 0
    for index, statement in enumerate(body[: forward_indices[-1] + 1]):
        branch = statement.body if isinstance(statement, ast.If) else []
        may_skip_batch = any(isinstance(node, (ast.Continue, ast.Break)) for node in branch)
        if batch_names & find_assigned_names([statement]) or may_skip_batch:
            augment_index = index + 1
    if augment_index > forward_indices[0]:
        line_number = body[augment_index - 1].lineno
        raise UnpatchableScriptError(
            f"a loop that changes or skips its batch on line {line_number}, with or after a backbone call",
            "Put augment after the last change.",
        )
    _check_sample_order(step, augment_index)
    return body[augment_index]


def _check_sample_order(step: TrainingStep, augment_index: int) -> None:
    """Raise if per-sample data from before `augment`, which reorders the batch, is used after it."""
    body = step.loop.body
    assigned_names = find_assigned_names([step.loop.target, *body[:augment_index]])
    stale_names = (step.per_sample_names & assigned_names) - {step.images_name, step.labels_name}
    order_independent_uses = find_attribute_owners(body, _ORDER_INDEPENDENT_ATTRIBUTES)
    for node in walk_nodes(body):
        if isinstance(node, ast.Call) and get_variable_name(node.func) == "len":
            order_independent_uses += node.args

    for node in walk_nodes(body[augment_index:]):
        if not isinstance(node, ast.Name) or not isinstance(node.ctx, ast.Load):
            continue
        if node.id in stale_names and node not in order_independent_uses:
            raise UnpatchableScriptError(
                f"a loop that also uses {node.id}, on line {node.lineno}, which must be reordered by darface.index",
                f"Follow augment with: {node.id} = {node.id}[darface.index.to({node.id}.device)]",
            )


def _find_attach_point(scope: Scope, step: TrainingStep, config_names: set[str | None]) -> ast.stmt:
    """Return the statement that zeroes the epoch counter, or else the outermost loop.

    The former is used only if it follows every assignment to an argument of `attach`. In the host it precedes the
    code that loads a checkpoint.
    """
    loops = [node for node in walk_nodes(scope.body) if isinstance(node, (ast.For, ast.While))]
    outer_loop = next(loop for loop in loops if step.loop in walk_nodes([loop]))
    references = [node for node in walk_nodes(scope.body) if isinstance(node, (ast.Name, ast.Attribute))]
    earlier_references = [node for node in references if node.lineno < outer_loop.lineno]
    module_names = {*step.backbone_names, step.head_name}
    are_built_earlier = module_names <= find_assigned_names(earlier_references)
    if not are_built_earlier or module_names & find_assigned_names([outer_loop]):
        raise UnpatchableScriptError(
            f"a loop on line {outer_loop.lineno} whose backbone and head are not built before it, in its function",
            "Call attach once, where both are built, and pass its result to the loop.",
        )

    required_names = {*module_names, *config_names, "total_step"}
    last_assignment_line = 0
    for node in earlier_references:
        name = node.id if isinstance(node, ast.Name) else node.attr
        if name in required_names and isinstance(node.ctx, ast.Store):
            last_assignment_line = max(last_assignment_line, node.lineno)

    counter_names = find_loaded_names([outer_loop.iter]) if isinstance(outer_loop, ast.For) else set()
    for statement in scope.body:
        if isinstance(statement, ast.Assign) and last_assignment_line < statement.lineno < outer_loop.lineno:
            is_zero = isinstance(statement.value, ast.Constant) and statement.value.value == 0
            if is_zero and get_variable_name(statement.targets[0]) in counter_names:
                return statement
    return outer_loop


def _find_import_point(tree: ast.Module, before_attach: ast.stmt) -> ast.stmt:
    """Return the first import of torch, or else the top-level statement that contains `before_attach`.

    The plugin imports torch, and a script may set environment variables that torch reads before it does so itself.
    """
    earlier_statements = [statement for statement in tree.body if statement.lineno <= before_attach.lineno]
    for statement in earlier_statements:
        if isinstance(statement, (ast.Import, ast.ImportFrom)):
            module_name = getattr(statement, "module", None) or statement.names[0].name
            if module_name.partition(".")[0] == "torch":
                return statement
    return earlier_statements[-1]
