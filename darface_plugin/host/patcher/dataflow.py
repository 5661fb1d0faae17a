"""Data-flow analysis of a `for` loop: traces its batch through the loop body to the loss of a backward pass.

The queries on the syntax tree stay within one scope: none descends into a nested function or class.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Union

# Tensor methods that change the device, dtype, layout or shape, and keep the samples and their order.
_CONVERSION_METHODS = ("to", "cuda", "cpu", "contiguous", "float", "long", "squeeze", "view")
# A variable on which the script accesses one of these is treated as a trained module.
_MODULE_ATTRIBUTES = ("parameters", "named_parameters", "state_dict", "module", "train")
# Tensor attributes whose results hold no per-sample data.
_NON_SAMPLE_ATTRIBUTES = ("size", "shape", "device", "dtype", "item")

Scope = Union[ast.Module, ast.FunctionDef]

ASSIGNMENT_TYPES = (ast.Assign, ast.AnnAssign, ast.AugAssign)
_NESTED_SCOPE_TYPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


class TrainingStep(NamedTuple):
    """The roles of a training loop's variables."""

    loop: ast.For
    backbone_names: tuple[str, ...]
    """The backbone, followed by any modules between it and the head."""
    head_name: str
    images_name: str
    labels_name: str
    loss_statement: ast.stmt | None
    """The statement that computes the loss, or None if the head computes it."""
    per_sample_names: set[str]
    """The variables that hold per-sample data of the loaded batch."""
    inline_transform_line: int | None
    """The line of the backbone's call, if the images or labels are expressions and not (converted) variables."""


class _Call(NamedTuple):
    """A call that a value derived from the batch has passed through."""

    callee_name: str
    """The name of the called variable, or "" if the callee is not a variable of the scope."""
    batch_arguments: tuple[ast.expr, ...]
    """The arguments that are batch data, as opposed to outputs of earlier calls."""
    statement: ast.stmt


_CallChain = tuple[_Call, ...]
"""The calls between the batch and a value, in order."""
_BATCH_DATA: _CallChain = ()


def find_training_steps(scope: Scope) -> Iterator[TrainingStep]:
    """Yield a TrainingStep for each innermost loop in `scope` whose loop variable flows into a backward pass."""
    variable_names = find_assigned_names(scope.body)
    if isinstance(scope, ast.FunctionDef):
        variable_names |= {node.arg for node in ast.walk(scope.args) if isinstance(node, ast.arg)}
    module_names = {get_variable_name(owner) for owner in find_attribute_owners(scope.body, _MODULE_ATTRIBUTES)}
    module_names.discard("")

    def trace_loop(loop: ast.For) -> TrainingStep | None:
        return _BatchTracer(loop, variable_names, module_names).find_step()

    for loop in _find_loops(scope.body):
        if not contains_call(loop.body, "backward"):
            continue
        has_inner_step = any(trace_loop(inner_loop) for inner_loop in _find_loops(loop.body))
        step = None if has_inner_step else trace_loop(loop)
        if step:
            yield step


def _find_loops(statements: list[ast.stmt]) -> list[ast.For]:
    return [node for node in walk_nodes(statements) if isinstance(node, ast.For)]


class _BatchTracer:
    """Visits the statements of one loop in order, and tracks the call chain of each variable."""

    def __init__(self, loop: ast.For, variable_names: set[str], module_names: set[str]) -> None:
        self._loop = loop
        self._variable_names = variable_names
        self._module_names = module_names
        batch_targets = [loop.target]
        if contains_call([loop.iter], "enumerate") and isinstance(loop.target, ast.Tuple):
            batch_targets = loop.target.elts[1:]
        self._per_sample_names = find_assigned_names(batch_targets)
        self._chains: dict[str, _CallChain] = dict.fromkeys(self._per_sample_names, _BATCH_DATA)
        self._definitions: dict[str, ast.expr] = {}  # The values of per-sample variables that the body introduces.
        self._first_module_call: _Call | None = None

    def find_step(self) -> TrainingStep | None:
        """Return the step that ends in the first backward pass through a backbone and a head, if there is one."""
        for node in walk_nodes(self._loop.body):
            if isinstance(node, ast.Expr) and contains_call([node], "backward"):
                loss_chain = self._trace_expression(node.value, node)
                step = self._build_step(loss_chain) if loss_chain else None
                if step:
                    return step
            elif isinstance(node, ASSIGNMENT_TYPES):
                self._trace_assignment(node)
        return None

    def _trace_assignment(self, statement: ast.stmt) -> None:
        """Update the chains of the variables that `statement` writes."""
        assignments = list(iterate_assignments([statement]))
        # As in Python, all values of a tuple assignment are evaluated before any target is bound.
        chains = [self._trace_expression(value, statement) for _, value in assignments]
        for (target, value), chain in zip(assignments, chains):
            if chain and self._first_module_call is None and chain[0].callee_name in self._module_names:
                self._first_module_call = chain[0]
            for name in find_assigned_names([target]):
                if isinstance(statement, ast.AugAssign):
                    chain = _select_main_chain([self._chains.get(name), chain])
                self._bind_variable(name, value, chain)

    def _bind_variable(self, name: str, value: ast.expr, chain: _CallChain | None) -> None:
        """Record that the variable `name` is assigned `value`, whose call chain is `chain`."""
        previous_chain = self._chains.get(name)
        if chain is None:
            if previous_chain:
                del self._chains[name]
            return
        # In `images = transform(images)`, the result is still batch data unless the callee is a trained module.
        calls_module = any(call.callee_name in self._module_names for call in chain)
        if previous_chain == _BATCH_DATA and not calls_module:
            chain = _BATCH_DATA
        self._chains[name] = chain
        if chain == _BATCH_DATA and previous_chain is None:
            self._per_sample_names.add(name)
            self._definitions[name] = value

    def _trace_expression(self, node: ast.AST, statement: ast.stmt) -> _CallChain | None:
        """Return the call chain of `node`, a part of `statement`, or None if it does not derive from the batch."""
        if isinstance(node, ast.Name):
            return self._chains.get(node.id)
        if isinstance(node, ast.Attribute) and node.attr in _NON_SAMPLE_ATTRIBUTES:
            return None
        if isinstance(node, ast.Call) and get_variable_name(node.func) == "len":
            return None
        child_chains = {child: self._trace_expression(child, statement) for child in ast.iter_child_nodes(node)}
        chain = _select_main_chain(child_chains.values())
        if not isinstance(node, ast.Call) or chain is None:
            return chain

        callee_name = get_variable_name(node.func)
        if callee_name not in self._variable_names:
            callee_name = ""
        batch_arguments = [argument for argument in node.args if child_chains[argument] == _BATCH_DATA]
        batch_arguments += [keyword.value for keyword in node.keywords if child_chains[keyword] == _BATCH_DATA]
        # Other functions count only if they combine an output with batch data, as `cross_entropy(logits, labels)` does.
        if callee_name or (chain and batch_arguments):
            return (*chain, _Call(callee_name, tuple(batch_arguments), statement))
        return chain

    def _build_step(self, loss_chain: _CallChain) -> TrainingStep | None:
        """Assign roles to the calls in `loss_chain`. Return None unless it has a backbone, a head and labels."""
        module_calls = self._find_module_calls(loss_chain)
        if len(module_calls) < 2:
            return None
        backbone_call = module_calls[0]
        later_calls = loss_chain[loss_chain.index(backbone_call) + 1 :]
        label_calls = [call for call in later_calls if call.batch_arguments]
        if not label_calls:
            return None

        # A loop may run the backbone once on the loaded batch, then transform the batch and train on the result.
        if self._first_module_call and self._first_module_call.callee_name == backbone_call.callee_name:
            backbone_call = self._first_module_call
        backbone_line = backbone_call.statement.lineno
        images_name = _get_converted_name(backbone_call.batch_arguments[0]) if backbone_call.batch_arguments else ""
        argument_names = [_get_converted_name(argument) for call in label_calls for argument in call.batch_arguments]
        labels_name = next((name for name in argument_names if name != images_name), "")
        # `augment` precedes the backbone's call, so it needs the variable that later labels are converted from.
        if labels_name in self._definitions and self._definitions[labels_name].lineno > backbone_line:
            labels_name = _get_converted_name(self._definitions[labels_name])

        head_computes_loss = label_calls[-1] is module_calls[-1]
        return TrainingStep(
            loop=self._loop,
            backbone_names=tuple(call.callee_name for call in module_calls[:-1]),
            head_name=module_calls[-1].callee_name,
            images_name=images_name or "images",
            labels_name=labels_name or "labels",
            loss_statement=None if head_computes_loss else label_calls[-1].statement,
            per_sample_names=self._per_sample_names,
            inline_transform_line=None if images_name and labels_name else backbone_line,
        )

    def _find_module_calls(self, loss_chain: _CallChain) -> list[_Call]:
        """Return the calls of trained modules in `loss_chain`.

        If the script identifies fewer than two, return the calls of variables up to the first that takes the labels.
        """
        module_calls = [call for call in loss_chain if call.callee_name in self._module_names]
        if len(module_calls) >= 2:
            return module_calls
        label_calls = [call for call in loss_chain[1:] if call.batch_arguments]
        head_index = loss_chain.index(label_calls[0]) if label_calls else 0
        return [call for call in loss_chain[: head_index + 1] if call.callee_name]


def _select_main_chain(chains: Iterable[_CallChain | None]) -> _CallChain | None:
    """Return the chain with the most calls that take batch data, and of those the longest.

    In a sum of losses, this selects the classification loss.
    """

    def get_priority(chain: _CallChain) -> tuple[int, int]:
        batch_call_count = sum(1 for call in chain if call.batch_arguments)
        return batch_call_count, len(chain)

    candidates = [chain for chain in chains if chain is not None]
    return max(candidates, key=get_priority, default=None)


def _get_converted_name(node: ast.expr) -> str:
    """Return "x" for `x`, `x.to(device)`, `x.cuda().long()` and similar, and "" for any other expression."""
    while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _CONVERSION_METHODS:
        node = node.func.value
    return get_variable_name(node)


def walk_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield `nodes` and their descendants in pre-order."""
    stack = list(nodes)[::-1]
    while stack:
        node = stack.pop()
        yield node
        if not isinstance(node, _NESTED_SCOPE_TYPES):
            stack += list(ast.iter_child_nodes(node))[::-1]


def get_variable_name(node: ast.AST) -> str:
    """Return the identifier of a plain variable, or "" for any other node."""
    return node.id if isinstance(node, ast.Name) else ""


def find_assigned_names(nodes: Iterable[ast.AST]) -> set[str]:
    """Return the names of the variables that `nodes` write."""
    return {node.id for node in walk_nodes(nodes) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def find_loaded_names(nodes: Iterable[ast.AST]) -> set[str]:
    """Return the names of the variables that `nodes` read."""
    return {node.id for node in walk_nodes(nodes) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def find_attribute_owners(nodes: Iterable[ast.AST], attribute_names: tuple[str, ...]) -> list[ast.expr]:
    """Return the expression `owner` of each `owner.attribute` whose attribute is one of `attribute_names`."""
    attributes = [node for node in walk_nodes(nodes) if isinstance(node, ast.Attribute)]
    return [attribute.value for attribute in attributes if attribute.attr in attribute_names]


def iterate_assignments(nodes: Iterable[ast.AST]) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Yield (target, value) for each assignment. `a, b = x, y` yields two pairs."""
    for node in walk_nodes(nodes):
        if not isinstance(node, ASSIGNMENT_TYPES) or node.value is None:
            continue
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        value = node.value
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
            yield from zip(target.elts, value.elts)
        else:
            yield target, value


def contains_call(nodes: Iterable[ast.AST], function_name: str) -> bool:
    """Return whether `nodes` call a function or method named `function_name`."""
    callees = (node.func for node in walk_nodes(nodes) if isinstance(node, ast.Call))
    return any(function_name in (get_variable_name(callee), getattr(callee, "attr", "")) for callee in callees)
